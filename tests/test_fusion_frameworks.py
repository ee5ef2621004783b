"""Fusion in unmodified Flax Linen, Flax NNX and Equinox layers."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.nn import silu

import jaxops
from tests.fusion_support import differentiated, fusing, listed
from tests.oracles import BF16, F32
from tests.support import assert_tracks_float32, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


class LinenBlock(nn.Module):
    dtype: np.dtype | None = None

    @nn.compact
    def __call__(self, x):
        layer = functools.partial(nn.Dense, dtype=self.dtype)
        x = nn.gelu(nn.DenseGeneral((2, 3), dtype=self.dtype)(x)).reshape(*x.shape[:-1], 6).astype(F32)
        return layer(5)(nn.silu(layer(8)(x)) * layer(8)(x))


def linen(x, dtype=None):
    model = LinenBlock(dtype)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), x)


def from_layers(make, call, x):
    def fn(layers, x):
        first, gate, up, down = (functools.partial(call, layer) for layer in layers)
        x = jax.nn.gelu(first(x))
        return down(silu(gate(x)) * up(x))

    return fn, jax.eval_shape(lambda: [make(*sizes) for sizes in [(4, 6), (6, 8), (6, 8), (8, 5)]])


FRAMEWORKS = {
    "linen": linen,
    "linen in bfloat16": functools.partial(linen, dtype=BF16),
    "nnx": functools.partial(
        from_layers,
        lambda *sizes: nnx.split(nnx.Linear(*sizes, rngs=nnx.Rngs(0))),
        lambda layer, x: nnx.merge(*layer)(x),
    ),
    "equinox": functools.partial(
        from_layers,
        functools.partial(eqx.nn.Linear, key=jax.random.key(0)),
        lambda layer, x: jax.vmap(jax.vmap(layer))(x),
    ),
}


each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


@each_framework
def test_what_is_fused(framework):
    x = jax.ShapeDtypeStruct((2, 3, 4), F32)
    fn, types = FRAMEWORKS[framework](x=x)
    assert listed(fusing(fn), types, x) == ["gated_mlp bias silu", "linear bias gelu_tanh"]


@pytest.mark.long
@each_framework
def test_values_and_gradients_are_kept(framework):
    x = normal(0, (2, 3, 4), F32)
    fn, types = FRAMEWORKS[framework](x=x)
    seeds = iter(range(1, 99))
    params = jax.tree.map(lambda leaf: normal(next(seeds), leaf.shape, F32, 0.5), types)
    with jaxops.config(implementation="ffi"):
        assert_tracks_float32(differentiated(fusing(fn))(params, x), differentiated(fn)(params, x))
