"""The specs' subjects. Transformed in the same way, in float64, the plain twin gives what is right."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.ops.registry import SPECS
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import assert_normwise


class Subject:
    def __init__(self, spec, name):
        described = spec.subjects[name]
        self.name, self.spec, self.sample = name, spec, described.sample
        self.ours, self.plain = (
            spec.function(self.sample),
            functools.partial(spec.plain, **self.sample.options),
        )
        self.axes, self.result_axes = (side.split(",") for side in described.axes.split("->"))
        self.kernels = described.native_calls or ()
        self.implementation = None if described.native_calls is None else "ffi"
        self.has_float32 = any(operand.dtype == F32 for operand in self.sample.operands)

    def inputs(self, seed=0, batch=(), dtype=None):
        """Values that bfloat16 holds, whatever their dtype."""
        return [
            jnp.asarray(
                dataclasses.replace(operand, shape=(*batch, *operand.shape), dtype=BF16)
                .values(10 * seed + index)
                .astype(dtype or operand.dtype)
            )
            for index, operand in enumerate(self.sample.operands)
        ]


SUBJECTS = {name: Subject(spec, name) for spec in SPECS.values() for name in spec.subjects}


def cotangent_like(result):
    """Any dtype holds it, and it is sharded like the result."""
    weights = np.random.default_rng(99).standard_normal(result.shape).astype(BF16).astype(result.dtype)
    return jnp.zeros_like(result) + weights


def differentiated(fn):
    """The output and every gradient."""

    def step(*inputs):
        out, pullback = jax.vjp(fn, *inputs)
        return out, *pullback(jax.tree.map(cotangent_like, out))

    return step


def in_float64(fn, inputs):
    with jax.enable_x64():
        return jax.tree.map(f64, jax.jit(fn)(*(jnp.asarray(array).astype(np.float64) for array in inputs)))


def assert_matches(results, expected, dtype=BF16):
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_normwise(got, exact, dtype)
