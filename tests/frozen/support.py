"""An oracle for quantised weights, from the layout that docs/frozen-weights.md describes."""

import jax
import numpy as np
import pytest
import scipy.stats

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import F32
from tests.support import normal

formats = pytest.mark.parametrize("format", ["int8", "nf4"])
# As QLoRA defines them.
_TAIL = 1 - (1 / 30 + 1 / 32) / 2
_QUANTILES = [
    *-scipy.stats.norm.ppf(np.linspace(_TAIL, 0.5, 8)),
    *scipy.stats.norm.ppf(np.linspace(0.5, _TAIL, 9)[1:]),
]
NF4 = np.array(_QUANTILES) / _QUANTILES[-1]


def packed(format, seed, shape, dtype=F32, scale=0.1):
    return jaxops.quantize_weights(normal(seed, shape, dtype, scale), format, where=True)


def by_the_manual(weight):
    axis, block = weight.packing.axis, weight.packing.block
    codes, scales = (np.moveaxis(np.asarray(each), axis, 0) for each in (weight.codes, weight.scales))
    places = np.arange(weight.shape[axis] if weight.shape else 1)
    if weight.format == "nf4":
        codes = NF4[np.stack([codes % 16, codes // 16], 1).reshape(2 * len(codes), *codes.shape[1:])]
    return np.moveaxis(codes[places] * f64(scales[places // block]), 0, axis).reshape(weight.shape)


def assert_close_trees(got, wanted, bound):
    assert jax.tree.map(lambda x: (x.shape, x.dtype), got) == jax.tree.map(
        lambda x: (x.shape, x.dtype), wanted
    )
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(f64(ours) - f64(theirs)) <= bound * np.linalg.norm(f64(theirs))
