"""Operands in 8 bits, and their products, in plain JAX. ffi/cpu/quantize gives the same numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, FLOAT32, stored_as
from jaxops.recipe import Format

ROTATION_SIZE = 64
# A smaller peak's factor would overflow.
_LEAST_PEAK = np.float32(2.0**-110)
# The most products of levels whose sum fits an int32.
_DEEPEST_SUM = 2**17
_LAST_AXES = ((1,), (1,)), ((), ())


class Levels(NamedTuple):
    """`values * scales[:, None]` stands for an operand, whose summed axes are merged and come last."""

    values: Array
    scales: Array  # For a whole tensor, one.


def _rotation() -> np.ndarray:
    """Sylvester's Hadamard matrix would turn a constant run into one outlier. With these signs it is flat."""
    index = np.arange(ROTATION_SIZE)[:, None]
    return (-1.0) ** (np.bitwise_count(index & index.T) + np.bitwise_count(index & index >> 3)) / 8


def _rotated(matrix: Array) -> Array:
    lines, depth = matrix.shape
    padded = jnp.pad(matrix, ((0, 0), (0, -depth % ROTATION_SIZE)))
    runs = padded.reshape(lines * (padded.shape[1] // ROTATION_SIZE), ROTATION_SIZE)
    rotation = jnp.asarray(_rotation(), matrix.dtype)
    precision = lax.Precision.HIGHEST if matrix.dtype == FLOAT32 else lax.Precision.DEFAULT
    product = compat.contract(
        runs, rotation, ((1,), (0,)), precision=precision, preferred_element_type=FLOAT32
    )
    return product.reshape(padded.shape)


def _peaks(wide: Array, axes: Sequence[int]) -> Array:
    """Compared as integers, since some back ends' maximum drops a NaN."""
    sizes = lax.bitcast_convert_type(wide, np.int32) & 0x7FFFFFFF
    return sizes.max(tuple(axes), keepdims=True, initial=_LEAST_PEAK.view(np.int32))


def _rounded(wide: Array, form: Format, axes: Sequence[int]) -> tuple[Array, Array]:
    bits = _peaks(wide, axes if form.scale == "line" else range(wide.ndim))
    peak = lax.bitcast_convert_type(bits, FLOAT32)
    if form.dtype == "int8":
        levels = lax.round(wide * (127 / peak), lax.RoundingMethod.TO_NEAREST_EVEN)
        return levels.astype(np.int8), peak * np.float32(1 / 127)
    # The least power of two that brings the peak within range. Both formats end at 1.75 times a power of two.
    exponent = ((bits + 0x1FFFFF) >> 23) - (jnp.finfo(form.dtype).maxexp - 1)
    scale, factor = (lax.bitcast_convert_type(each << 23, FLOAT32) for each in (exponent, 254 - exponent))
    return (wide * factor).astype(form.dtype), jnp.where(jnp.isfinite(peak), scale, np.float32(np.nan))


def _as_matrix(array: Array, axes: Sequence[int]) -> Array:
    """With these axes merged, and last."""
    free = [axis for axis in range(array.ndim) if axis not in axes]
    return array.transpose(*free, *axes).reshape(
        [math.prod(array.shape[axis] for axis in each) for each in (free, axes)]
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def to_levels(form: Format, compute: np.dtype, axes: Sequence[int], array: Array) -> Levels:
    """For a sum over `axes`. It is first rounded to `compute`, as it would be to travel between devices."""
    array = stored_as(array, compute) if compute.itemsize == 2 else array.astype(FLOAT32)
    if form.rotate:
        values, scales = _rounded(_rotated(_as_matrix(array, axes)), form, [1])
        return Levels(values, scales.ravel())
    # Rounding comes first, so that both ways of summing over an array can share it.
    values, scales = _rounded(array.astype(FLOAT32), form, axes)
    return Levels(_as_matrix(values, axes), scales.ravel())


@to_levels.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "a second derivative reached an operand that was saved in 8 bits, and would come out wrong. "
        "Differentiate inside `with jaxops.config(forward_mode=True):`, or use a Recipe with dw=None."
    )


def _integer_sums(a: Array, b: Array) -> Array:
    depth = a.shape[1]
    if not isinstance(depth, int):  # It might overflow. Levels are exact in bfloat16.
        return compat.contract(
            a.astype(BFLOAT16), b.astype(BFLOAT16), _LAST_AXES[0], preferred_element_type=FLOAT32
        )
    chunks = (slice(start, start + _DEEPEST_SUM) for start in range(0, max(depth, 1), _DEEPEST_SUM))
    parts = (lax.dot_general(a[:, chunk], b[:, chunk], _LAST_AXES, None, np.int32) for chunk in chunks)
    return functools.reduce(lax.add, (part.astype(FLOAT32) for part in parts))


def multiplied(a: Levels, b: Levels, dtype: np.dtype = FLOAT32) -> Array:
    """The matrix `a @ b.T`."""
    if a.values.dtype == np.int8:
        return (_integer_sums(a.values, b.values) * a.scales[:, None] * b.scales[None]).astype(dtype)
    # XLA hands cuBLASLt a product that is followed by one scalar. That is a power of two, so exact in
    # bfloat16. Any lower precision would let Hopper drop bits of its sums.
    written = BFLOAT16 if dtype == BFLOAT16 else FLOAT32
    sums = lax.dot_general(a.values, b.values, _LAST_AXES, lax.Precision.HIGHEST, written)
    return (sums * (a.scales[:, None] * b.scales[None]).astype(written)).astype(dtype)
