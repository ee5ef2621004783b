"""Fusion in unmodified Flax Linen and Equinox layers."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.constants import BF16, F32
from tests.framework_support import assert_block_is_fused, assert_fusion_keeps_results, from_layers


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


FRAMEWORKS = {
    "linen": linen,
    "linen in bfloat16": functools.partial(linen, dtype=BF16),
    "equinox": functools.partial(
        from_layers,
        functools.partial(eqx.nn.Linear, key=jax.random.key(0)),
        lambda layer, x: jax.vmap(jax.vmap(layer))(x),
    ),
}


each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


@each_framework
def test_what_is_fused(framework):
    assert_block_is_fused(FRAMEWORKS[framework])


@pytest.mark.long
@each_framework
def test_values_and_gradients_are_kept(framework):
    assert_fusion_keeps_results(FRAMEWORKS[framework])
