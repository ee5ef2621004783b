"""Inputs for attention, and its comparison with the oracle."""

import contextlib
import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.ops.attention import oracle, strips
from jaxops.ops.attention.stages import AttentionStage
from jaxops.ops.specs.float64 import f64, sum_to
from tests.constants import F32
from tests.support import assert_normwise, normal, with_gradients

KEY = jax.random.key(3)


@dataclasses.dataclass(eq=False)
class Case:
    queries: int
    keys: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch: int = 2
    heads: tuple[int, int] = (2, 1)
    sizes: tuple[int, int] = (8, 8)
    dtype: Any = F32
    bias: Any = None  # A shape, or an array.
    change: Any = None  # Edits float64 copies of the query, the key and the value in place.

    @functools.cached_property
    def inputs(self):
        """The operands, then the cotangent."""
        (heads, key_heads), (size, value_size) = self.heads, self.sizes
        rows, cols = (self.batch, self.queries, heads), (self.batch, self.keys, key_heads)
        shapes = (*rows, size), (*cols, size), (*cols, value_size), (*rows, value_size)
        *factors, dout = (normal(seed, shape, self.dtype) for seed, shape in enumerate(shapes))
        if self.change:
            self.change(*(changed := [np.array(f64(each)) for each in factors]))
            factors = [jnp.asarray(each.astype(self.dtype)) for each in changed]
        bias = normal(9, self.bias, F32) if isinstance(self.bias, tuple) else self.bias
        return *factors, *[bias] * (bias is not None), dout

    @functools.cached_property
    def exact(self):
        query, key, value, *bias, dout = map(f64, self.inputs)
        options = dict(self.options)
        if rate := options.get("dropout_rate"):
            shape = self.batch, self.heads[0], self.queries, self.keys
            options["kept"] = np.asarray(jaxops.dropout_mask(KEY, shape, rate)) / (1 - rate)
        return oracle.attention(query, key, value, dout, *bias, **options)

    def function(self, implementation=None):
        return functools.partial(jaxops.dot_product_attention, implementation=implementation, **self.options)

    def step(self, implementation=None):
        return functools.partial(with_gradients, self.function(implementation))

    def assert_right(self, results):
        for got, exact, like in zip(
            results, self.exact.values(), (self.inputs[-1], *self.inputs[:-1]), strict=False
        ):
            assert (got.shape, got.dtype) == (like.shape, like.dtype)
            assert_normwise(got, sum_to(exact, got.shape), self.dtype)

    def check(self, implementation):
        self.assert_right(_jitted(self, implementation)(*self.inputs))


@functools.cache
def _jitted(case, implementation):
    """Cached, so that the instruction sets share one compilation."""
    return jax.jit(case.step(implementation))


@contextlib.contextmanager
def on_matrix_units(fewest_rows=256):
    """XLA's kernel for an accelerator, in small strips. Its 16-bit products are exact in float32."""
    einsum = jnp.einsum

    def widened(axes, a, b, preferred_element_type=None, **options):
        if preferred_element_type is None:
            return einsum(axes, a, b, **options)
        return einsum(axes, a.astype(F32), b.astype(F32)).astype(preferred_element_type)

    with (
        mock.patch.object(jnp, "einsum", widened),
        mock.patch.object(AttentionStage, "xla", AttentionStage.xla_on_accelerator),
        mock.patch.multiple(strips, _STRIP_SCORES=1, _FEWEST_ROWS=fewest_rows),
    ):
        jax.clear_caches()
        yield
    jax.clear_caches()


def booleans(shape, share):
    return np.random.default_rng(4).random(shape) < share


def packed(batch, length, documents):
    return np.sort(np.random.default_rng(5).integers(documents, size=(batch, length)))


def dropping(rate):
    return {"dropout_rate": rate, "dropout_key": KEY}
