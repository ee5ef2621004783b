"""Unmodified Flax Linen and Equinox models. Each builder gives a loss and its parameters."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.framework_support import CAUSAL, IMAGES, TOKENS, assert_products_run_in_half, cross_entropy
from tests.support import assert_tracks_float32

KEY = jax.random.key(0)


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 16)(tokens) + self.param("positions", nn.initializers.normal(1), (8, 16))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=CAUSAL)
        return nn.Dense(20)(x + nn.remat(nn.Dense)(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x)))))


class LinenConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.silu(nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3))(x)))
        return nn.Dense(5)(nn.max_pool(nn.ConvTranspose(4, (3, 3))(x), (2, 2), (2, 2)).mean((1, 2)))


def linen_loss(model, inputs):
    variables = jax.jit(model.init)(KEY, inputs)

    def loss(params):
        return cross_entropy(model.apply({**variables, "params": params}, inputs, mutable=["batch_stats"])[0])

    return loss, variables["params"]


class EquinoxTransformer(eqx.Module):
    layers: tuple

    def __init__(self):
        keys = jax.random.split(KEY, 3)
        self.layers = (
            eqx.nn.Embedding(20, 16, key=keys[0]),
            eqx.nn.LayerNorm(16),
            eqx.nn.MultiheadAttention(2, 16, key=keys[1]),
            eqx.nn.MLP(16, 20, 32, 1, jax.nn.gelu, key=keys[2]),
        )

    def __call__(self, tokens, state):
        embed, norm, attention, mlp = self.layers
        x = jax.vmap(embed)(tokens)
        h = jax.vmap(norm)(x)
        return jax.vmap(mlp)(x + attention(h, h, h, mask=CAUSAL)), state


class EquinoxConvNet(eqx.Module):
    layers: tuple

    def __init__(self):
        self.layers = (
            eqx.nn.Conv2d(3, 4, 3, key=KEY),
            eqx.nn.BatchNorm(4, "batch", mode="batch"),
            eqx.nn.Linear(4, 5, key=KEY),
        )

    def __call__(self, x, state):
        conv, norm, head = self.layers
        x, state = norm(conv(x.transpose(2, 0, 1)), state)
        return head(jax.nn.silu(x).mean((1, 2))), state


def equinox_loss(cls, inputs):
    model, state = eqx.nn.make_with_state(cls)()
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params):
        batched = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")
        return cross_entropy(batched(inputs, state)[0])

    return loss, params


MODELS = {
    "linen transformer": lambda: linen_loss(LinenTransformer(), TOKENS),
    "linen convolutions": lambda: linen_loss(LinenConvNet(), IMAGES),
    "equinox transformer": lambda: equinox_loss(EquinoxTransformer, TOKENS),
    "equinox convolutions": lambda: equinox_loss(EquinoxConvNet, IMAGES),
}


@pytest.mark.long
@pytest.mark.parametrize("model", MODELS)
def test_every_product_runs_in_half_precision(model):
    assert_products_run_in_half(*MODELS[model]())


def test_an_equinox_module_is_a_function_and_an_argument():
    model, x = eqx.nn.MLP(3, 2, 8, 1, key=KEY), jnp.ones(3)
    gradient = eqx.filter_grad(jaxops.autocast(lambda model: model(x).sum(), "c=bf16"))(model)
    assert_tracks_float32(
        [jaxops.autocast(model, "c=bf16")(x), gradient],
        [model(x), eqx.filter_grad(lambda model: model(x).sum())(model)],
    )
