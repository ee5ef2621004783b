"""The two formats of frozen weights, as arithmetic. docs/frozen-weights.md describes what is stored."""

import dataclasses
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import FLOAT32, stored_as

FORMATS = ("int8", "nf4")
# Quantiles of the normal distribution, from Dettmers et al., "QLoRA" (2023), appendix E.
NF4_VALUES = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip
_NF4_BLOCK, _LEAST_INT8_BLOCK = 64, 128
_LARGEST_INT8_SCALE = np.nextafter(np.finfo(np.float32).max / np.float32(127), np.float32(0))


@dataclasses.dataclass(frozen=True)
class Packing:
    """All that is static in a quantised array. It holds for any stack or slice of it along other axes."""

    format: str
    dtype: np.dtype
    axis: int  # That of the blocks, counted from the end. It is 0 for a scalar, which is stored as a vector.
    block: int
    padding: int  # 1 if the last byte along the axis has only one value in use.
    # What its values are rounded to, if that was narrower before a cast.
    rounded_to: np.dtype

    @property
    def per_byte(self) -> int:
        return 2 if self.format == "nf4" else 1

    def length(self, codes_shape: tuple[int, ...]) -> int:
        return codes_shape[self.axis or -1] * self.per_byte - self.padding


def _block(format: str, length: int) -> int:
    """Where it can, it divides the length, so that the axis can be sharded or merged with another."""
    if format == "int8":
        return max(length // math.gcd(length, 2 ** max((length // _LEAST_INT8_BLOCK).bit_length() - 1, 0)), 1)
    count = max(-(-length // _NF4_BLOCK), 1)
    return length // count if length and length % (2 * count) == 0 else _NF4_BLOCK


def packing_for(format: str, shape: tuple[int, ...], dtype: np.dtype, axis: int) -> Packing:
    length = shape[axis] if shape else 1
    return Packing(format, dtype, axis, _block(format, length), length % 2 if format == "nf4" else 0, dtype)


def _in_runs(array: Array, axis: int, size: int) -> Array:
    """The axis becomes two, of which the second has this size."""
    count = -(-array.shape[axis] // size)
    padded = jnp.pad(
        array, [(0, (count * size - each) * (place == axis)) for place, each in enumerate(array.shape)]
    )
    return padded.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :])


def _merged(runs: Array, axis: int, length: int) -> Array:
    return lax.slice_in_dim(lax.collapse(runs, axis, axis + 2), 0, length, axis=axis)


def encoded(packing: Packing, array: Array) -> tuple[Array, Array]:
    """The codes and the scales."""
    wide = jnp.atleast_1d(array).astype(FLOAT32)
    axis = packing.axis % wide.ndim
    blocks = _in_runs(wide, axis, packing.block)
    peaks = jnp.abs(blocks).max(axis + 1, keepdims=True)
    # XLA multiplies by the reciprocal, which for the largest floats is flushed to zero.
    shrink = jnp.where(peaks > 2.0**64, np.float32(2.0**-64), 1)
    units = _merged(blocks * shrink / jnp.where(peaks > 0, peaks * shrink, 1), axis, wide.shape[axis])
    if packing.format == "int8":
        return jnp.round(units * 127).astype(np.int8), jnp.minimum(
            peaks.squeeze(axis + 1) / 127, _LARGEST_INT8_SCALE
        )
    nearest = sum((units > (low + high) / 2).astype(np.uint8) for low, high in itertools.pairwise(NF4_VALUES))
    even, odd = jnp.unstack(_in_runs(jnp.asarray(nearest), axis, 2), axis=axis + 1)
    return even | odd << 4, peaks.squeeze(axis + 1)


def _looked_up(nibbles: Array, values: np.ndarray) -> Array:
    """Selections fuse on every device, and a gather may not."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return jnp.where(
        nibbles & half != 0, _looked_up(nibbles, values[half:]), _looked_up(nibbles, values[:half])
    )


def values_of(packing: Packing, codes: Array, places: Array, scales: Array) -> Array:
    """Elementwise. Each of the `places` is 0 or 1, for a value within its byte."""
    units = codes.astype(FLOAT32) if packing.format == "int8" else _looked_up(codes >> 4 * places, NF4_VALUES)
    values = units * scales
    if packing.rounded_to.itemsize == 2 and packing.rounded_to != packing.dtype:
        values = stored_as(values, packing.rounded_to)
    return values.astype(packing.dtype)


def decoded(packing: Packing, codes: Array, scales: Array) -> Array:
    axis, length = (packing.axis or -1) % codes.ndim, packing.length(codes.shape)

    def repeated(array: Array, times: int) -> Array:
        shape = (*array.shape[: axis + 1], times, *array.shape[axis + 1 :])
        return _merged(jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis, length)

    wide = repeated(codes, packing.per_byte)
    places = (lax.broadcasted_iota(np.int32, wide.shape, axis) & 1).astype(np.uint8)
    values = values_of(packing, wide, places, repeated(scales, packing.block))
    return values if packing.axis else values.squeeze(-1)
