"""Tunix's models, with the loss of its supervised trainer."""

import dataclasses
import functools
import importlib
import math
import types

import jax.numpy as jnp
from flax import nnx
from tunix.rl import algo_core
from tunix.sft import peft_trainer, utils

from tests.outside.batch import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    KEY_HEADS,
    LAYERS,
    VOCAB_SIZE,
    WIDTH,
    Model,
    randomised,
)

SIZES = {
    "num_layers": LAYERS,
    **dict.fromkeys(["vocab_size", "num_embed"], VOCAB_SIZE),
    "embed_dim": WIDTH,
    "hidden_dim": HIDDEN,
    "num_heads": HEADS,
    "num_kv_heads": KEY_HEADS,
    **dict.fromkeys(["head_dim", "global_key_size"], HEAD_SIZE),
    "sliding_window_size": 4,
    "rope_theta": 10_000,
    "norm_eps": 1e-6,
    "param_dtype": jnp.float32,
    "final_logit_softcap": 30.0,
    "attn_logits_soft_cap": 50.0,
    **dict.fromkeys(["use_post_attn_norm", "use_post_ffw_norm"], True),
}


def network(name, remat="NONE", **options):
    module = importlib.import_module(f"tunix.models.{name.lower()}.model")
    sizes = SIZES | {"remat_config": module.RematConfig[remat]}
    if name == "Gemma":
        sizes["attention_types"] = [module.AttentionType.LOCAL_SLIDING, module.AttentionType.GLOBAL]
    fields = {field.name for field in dataclasses.fields(module.ModelConfig)}
    config = module.ModelConfig(**{key: sizes[key] for key in fields & sizes.keys()}, **options)
    return nnx.split(nnx.eval_shape(lambda: getattr(module, name)(config, rngs=nnx.Rngs(0))))


def build(*arguments, **options):
    structure, params = network(*arguments, **options)

    def loss(params, tokens, is_real):
        positions, mask = utils.build_positions_from_mask(is_real), utils.make_causal_attn_mask(is_real)
        return peft_trainer._default_loss_fn(nnx.merge(structure, params), tokens, is_real, positions, mask)

    return Model(loss, randomised(params))


def with_grpo(*arguments, **options):
    """The first quarter of each sequence is its prompt. It gives the loss and its logged statistics."""
    structure, params = network(*arguments, **options)
    config = types.SimpleNamespace(
        beta=0.04,
        epsilon=0.2,
        temperature=0.9,
        loss_algo="grpo",
        loss_agg_mode="sequence-mean-token-mean",
        kl_loss_mode="low_var_kl",
        kl_clamp_value=None,
    )

    def loss(params, tokens, is_real):
        prompt, completion = jnp.split(tokens * is_real, [tokens.shape[1] // 4], 1)
        example = types.SimpleNamespace(
            prompt_ids=prompt,
            completion_ids=completion,
            completion_mask=(completion != 0).astype(jnp.int32),
            advantages=jnp.cos(jnp.arange(len(tokens))),
            old_per_token_logps=None,
            ref_per_token_logps=jnp.full(completion.shape, -math.log(VOCAB_SIZE)),
        )
        return algo_core.grpo_loss_fn(nnx.merge(structure, params), example, config, pad_id=0, eos_id=1)

    return Model(loss, randomised(params))


MODELS = {
    **{
        name: functools.partial(build, name)
        for name in ("Gemma", "Gemma3", "Gemma4", "Llama3", "Qwen2", "Qwen3")
    },
    "Gemma4 with experts": functools.partial(
        build,
        "Gemma4",
        enable_moe=True,
        num_experts=4,
        num_experts_per_tok=2,
        expert_dim=16,
        moe_dense_hidden_dim=24,
    ),
    "Qwen3 with remat": functools.partial(build, "Qwen3", "BLOCK"),
    "Qwen3 in bfloat16": functools.partial(build, "Qwen3", dtype=jnp.bfloat16),
}
