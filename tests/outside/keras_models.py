"""The language models of keras-hub that take only text, with their tasks' own heads and Keras' loss."""

import functools
import inspect
import os

os.environ["KERAS_BACKEND"] = "jax"

import jax.numpy as jnp
import keras
import keras_hub

from tests.outside.batch import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KEY_HEADS,
    LAYERS,
    LENGTH,
    VOCAB_SIZE,
    WIDTH,
    Model,
    randomised,
)

SIZES = {
    **dict.fromkeys(["vocabulary_size", "text_vocab_size", "vocab_size_per_layer_input"], VOCAB_SIZE),
    **dict.fromkeys(["num_layers", "num_hidden_layers"], LAYERS),
    **dict.fromkeys(["hidden_dim", "embedding_dim", "hidden_size", "text_hidden_size"], WIDTH),
    **dict.fromkeys(["intermediate_dim", "moe_intermediate_dim", "shared_expert_intermediate_dim"], HIDDEN),
    "shared_expert_intermediate_size": HIDDEN,
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_query_heads"], HEADS),
    "num_key_value_heads": KEY_HEADS,
    **dict.fromkeys(["head_dim", "head_size"], HEAD_SIZE),
    **dict.fromkeys(["hidden_size_per_layer_input", "altup_num_inputs", "laurel_rank", "sliding_window"], 4),
    "intermediate_size": [HIDDEN] * LAYERS,
    "hidden_activation": "gelu_approximate",
    "pad_token_id": 0,
    "num_experts": 5,
    "top_k": 2,
    "image_size": None,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "rope_layer_enabled_list": [True, False],
    "layer_norm_epsilon": 1e-6,
    "max_position_embeddings": 64,
    "rope_theta": 1e4,
    "partial_rotary_factor": 1.0,
}
for side in ("encoder", "decoder"):
    SIZES |= {f"{side}_{name}": SIZES[name] for name in list(SIZES)}
OWN = {
    "Gemma2": {
        "attention_logit_soft_cap": 50.0,
        "final_logit_soft_cap": 30.0,
        "use_post_ffw_norm": True,
        "use_post_attention_norm": True,
        "use_sliding_window_attention": True,
        "sliding_window_size": 4,
    },
    **{name: {"layer_types": ["linear_attention", "full_attention"]} for name in ("Qwen3_5", "Qwen3_5Moe")},
    **{name: {"sliding_window": 4} for name in ("T5Gemma", "T5Gemma2")},
}
TASKS = {
    "CausalLM": "Bloom Falcon GPT2 GPTNeoX Gemma Gemma3 Gemma4 GptOss Llama Llama3 Mistral Mixtral OPT Phi3"
    " Qwen2 Qwen3 Qwen3Moe Qwen3_5 Qwen3_5Moe QwenMoe SmolLM3 Gemma3n RWKV7",
    "MaskedLM": "Albert Bert DebertaV3 DistilBert FNet Roberta RoformerV2 XLMRoberta",
    "Seq2SeqLM": "Bart T5 T5Gemma T5Gemma2",
}


def build(name, **options):
    task = getattr(keras_hub.models, name)
    parameters = inspect.signature(task.backbone_cls.__init__).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and each.name in SIZES]
    backbone = task.backbone_cls(**{name: SIZES[name] for name in required}, **options)
    model = task(backbone=backbone, preprocessor=None)
    others = [each.value for each in model.non_trainable_variables]

    def loss(params, tokens, is_real):
        positions = jnp.broadcast_to(jnp.arange(LENGTH), tokens.shape)
        kinds = {"token_ids": tokens, "padding_mask": is_real, "segment_ids": tokens % 2}
        inputs = {
            key: next((x for kind, x in kinds.items() if key.endswith(kind)), positions)
            for key in model.input
        }
        logits, _ = model.stateless_call(params, others, inputs, training=True)
        cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return cross_entropy(jnp.roll(tokens, -1, 1), logits, is_real)

    return Model(loss, randomised(list(model.trainable_variables)))


MODELS = {
    name: functools.partial(build, name + task, **OWN.get(name, {}))
    for task in TASKS
    for name in TASKS[task].split()
}
MODELS["Gemma2"] = functools.partial(build, "GemmaCausalLM", **OWN["Gemma2"])
