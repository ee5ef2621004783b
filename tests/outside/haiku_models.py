"""Haiku ships layers and no language model, so this makes one of them."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp

from tests.outside.batch import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    IS_REAL,
    LAYERS,
    LENGTH,
    TOKENS,
    VOCAB_SIZE,
    WIDTH,
    Model,
    next_token_loss,
    randomised,
)


def layer_norm(**options):
    return hk.LayerNorm(-1, create_scale=True, create_offset=True, **options)


def build(norm, is_stacked=False):
    def forward(tokens, is_real):
        mask = is_real[:, None, None] & jnp.tri(LENGTH, dtype=bool)

        def block(x):
            h = norm()(x)
            x += hk.MultiHeadAttention(HEADS, HEAD_SIZE, w_init=hk.initializers.Constant(0))(h, h, h, mask)
            return x + hk.nets.MLP([HIDDEN, WIDTH], activation=jax.nn.gelu)(norm()(x))

        stack = hk.layer_stack(LAYERS)(hk.remat(block)) if is_stacked else hk.Sequential([block] * LAYERS)
        x = norm()(stack(hk.Embed(VOCAB_SIZE, WIDTH)(tokens)))
        return next_token_loss(hk.Linear(VOCAB_SIZE)(x), tokens, is_real)

    model = hk.without_apply_rng(hk.transform(forward))
    return Model(model.apply, randomised(jax.eval_shape(model.init, jax.random.key(0), TOKENS, IS_REAL)))


MODELS = {
    "LayerNorm": functools.partial(build, layer_norm),
    "fast variance": functools.partial(build, functools.partial(layer_norm, use_fast_variance=True)),
    "RMSNorm, stacked with remat": functools.partial(build, lambda: hk.RMSNorm(-1), is_stacked=True),
}
