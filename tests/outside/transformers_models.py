"""Every Flax language model of Transformers 4."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import transformers
from transformers.models.auto import modeling_flax_auto as auto

from tests.outside.batch import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KEY_HEADS,
    LAYERS,
    VOCAB_SIZE,
    WIDTH,
    Model,
    next_token_loss,
    randomised,
)

# A config keeps the names that it doesn't know, and ignores them.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"], LAYERS),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], HEADS),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "n_inner"], HIDDEN),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], HIDDEN),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], HEAD_SIZE),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 0),
    "vocab_size": VOCAB_SIZE,
    "num_key_value_heads": KEY_HEADS,
    "max_position_embeddings": 64,
}
OWN = {
    "big_bird": {"attention_type": "original_full"},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "longt5": {"local_radius": 3},
    "mistral": {"sliding_window": 4},
}
CLASSES = {
    **auto.FLAX_MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.FLAX_MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **auto.FLAX_MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def clip(x, min=None, max=None, a_max=None, clip=jnp.clip):
    """T5 uses a name that JAX has removed."""
    return clip(x, min, max if a_max is None else a_max)


with_old_clip = mock.patch.object(jnp, "clip", clip)


@with_old_clip
def build(name):
    config = transformers.AutoConfig.for_model(name, **SIZES, **OWN.get(name, {}))
    model = getattr(transformers, CLASSES[name])(config, _do_init=False)

    @with_old_clip
    def loss(params, tokens, is_real):
        decoder = {"decoder_input_ids": tokens, "decoder_attention_mask": is_real}
        logits = model(
            tokens,
            attention_mask=is_real.astype(int),
            params=params,
            dropout_rng=jax.random.key(0),
            **({"deterministic": False} if name == "opt" else {"train": True}),
            **(decoder if config.is_encoder_decoder else {}),
        ).logits
        return next_token_loss(logits, tokens, is_real)

    return Model(loss, randomised(model.params_shape_tree))


# Those two only wrap or rename others.
MODELS = {
    name: functools.partial(build, name) for name in CLASSES if name not in ("encoder-decoder", "gpt-sw3")
}
