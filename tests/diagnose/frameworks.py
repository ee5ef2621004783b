"""Flax Linen and Equinox models, each with one fault."""

import jax
import jax.numpy as jnp
import pytest

from tests.diagnose.survey import Call, Case, cross_entropy

eqx, nn = pytest.importorskip("equinox"), pytest.importorskip("flax.linen")

D = 16


class Block(nn.Module):
    gain: float
    layer_scale: float

    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        h = nn.gelu(nn.Dense(2 * D)(nn.LayerNorm()(x)))
        h = nn.Dense(D, name="down")(h * self.gain)  # planted
        return x + h * (self.layer_scale / self.gain)


class Decoder(nn.Module):
    settings: tuple

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(30, D, embedding_init=nn.initializers.normal(1))(tokens)
        for each in self.settings:
            x = Block(*each)(x, nn.make_causal_mask(tokens))
        return nn.Dense(30)(nn.LayerNorm()(x))


def drawn(draw, types):
    """Parameters of these types, without compiling the initialisers."""
    return jax.tree.map(lambda x: draw.normal(*x.shape) / D**0.5 + (x.ndim == 1) / 2, types)


def _decoder(draw, settings):
    depth, tokens = draw.below(3), draw.integers(30, 4, 13)
    model = Decoder(tuple(settings if place == depth else (1, 1) for place in range(3)))
    params = drawn(draw, jax.eval_shape(model.init, jax.random.key(0), tokens))
    return Call(
        lambda p, tokens: cross_entropy(model.apply(p, tokens[:, :-1]), tokens[:, 1:]), params, tokens
    )


def linen_gain(draw, k):
    return _decoder(draw, (k, 1))


def linen_layer_scale(draw, k):
    return _decoder(draw, (1, 1 / k))


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), padding="VALID")(x)  # planted
        x = nn.relu(nn.BatchNorm(False, use_fast_variance=False)(x))
        x = nn.relu(nn.BatchNorm(False)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(5)(nn.Dropout(0.1, deterministic=False)(x.mean((1, 2))))


def linen_batch_norm(draw, k):
    images, model = draw.normal(16, 8, 8, 3) + (k - 1), Convolutions()
    variables = drawn(draw, jax.eval_shape(model.init, jax.random.key(0), images))

    def loss(params, images, labels, key):
        logits, state = model.apply({**variables, "params": params}, images, rngs=key, mutable="batch_stats")
        return cross_entropy(logits, labels), state

    return Call(loss, variables["params"], images, draw.integers(5, 16), has_aux=True, key=jax.random.key(1))


class Tagger(eqx.Module):
    embedding: eqx.nn.Embedding
    cell: eqx.nn.GRUCell
    middle: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, key):
        self.embedding, self.cell = eqx.nn.Embedding(30, D, key=key), eqx.nn.GRUCell(D, D, key=key)
        self.middle, self.head = eqx.nn.Linear(D, D, use_bias=False, key=key), eqx.nn.Linear(D, 30, key=key)

    def __call__(self, tokens, gain, offset):
        inputs = jax.vmap(self.embedding)(tokens)
        _, states = jax.lax.scan(lambda h, x: (self.cell(x, h),) * 2, jnp.zeros(D), inputs)
        z = jax.vmap(self.middle)(states * gain + offset)  # planted
        return jax.vmap(self.head)(jnp.tanh(4 * (z - z.mean(0)) / gain))


def _tagger(draw, gain, offset):
    def loss(model, tokens):
        return cross_entropy(jax.vmap(lambda row: model(row, gain, offset))(tokens[:, :-1]), tokens[:, 1:])

    return Call(loss, drawn(draw, eqx.filter_eval_shape(Tagger, jax.random.key(0))), draw.integers(30, 4, 11))


def equinox_gain(draw, k):
    return _tagger(draw, k, 0)


def equinox_offset(draw, k):
    return _tagger(draw, 1, k - 1)


CASES = [
    Case(linen_gain, 1e5, "overflow"),
    Case(linen_layer_scale, 1e6, "underflow", "backward"),
    Case(linen_batch_norm, 150, "rounding", dtype="bf16"),
    Case(equinox_gain, 1e6, "overflow"),
    Case(equinox_offset, 400, "rounding"),
]
