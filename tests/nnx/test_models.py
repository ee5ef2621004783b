"""Autocast and fusion in unmodified Flax NNX models."""

import functools

import pytest
from flax import nnx

from tests.constants import F32
from tests.framework_support import (
    CAUSAL,
    IMAGES,
    TOKENS,
    assert_block_is_fused,
    assert_fusion_keeps_results,
    assert_products_run_in_half,
    cross_entropy,
    from_layers,
)
from tests.support import normal


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.positions = nnx.Embed(20, 16, rngs=rngs), nnx.Param(normal(1, (8, 16), F32))
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.norm, self.rms, self.drop = (
            nnx.LayerNorm(16, rngs=rngs),
            nnx.RMSNorm(16, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )
        self.up, self.down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[...]
        x += self.attention(self.norm(x), mask=CAUSAL)
        return self.embed.attend(x + self.drop(self.down(nnx.gelu(self.up(self.rms(x))))))


class ConvNet(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = (
            nnx.Conv(3, 4, (3, 3), rngs=rngs),
            nnx.Conv(4, 4, (3, 3), 2, feature_group_count=2, rngs=rngs),
        )
        self.norm, self.head = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, x):
        x = nnx.avg_pool(nnx.silu(self.norm(self.first(x))), (2, 2), (2, 2))
        return self.head(self.second(x).mean((1, 2)))


def loss_and_params(cls, inputs):
    graph, params, rest = nnx.split(cls(nnx.Rngs(0)), nnx.Param, ...)
    return lambda params: cross_entropy(nnx.merge(graph, params, rest, copy=True)(inputs)), params


@pytest.mark.long
@pytest.mark.parametrize(("cls", "inputs"), [(Transformer, TOKENS), (ConvNet, IMAGES)])
def test_every_product_runs_in_half_precision(cls, inputs):
    assert_products_run_in_half(*loss_and_params(cls, inputs))


block = functools.partial(
    from_layers,
    lambda *sizes: nnx.split(nnx.Linear(*sizes, rngs=nnx.Rngs(0))),
    lambda layer, x: nnx.merge(*layer)(x),
)


def test_what_is_fused():
    assert_block_is_fused(block)


@pytest.mark.long
def test_fusion_keeps_values_and_gradients():
    assert_fusion_keeps_results(block)
