"""Dropout as a sweep."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.pallas.device import RunSweep, Swept
from jaxops.backends.pallas.sweep import LANES, Mask, Sweep
from jaxops.backends.stage import Arrays
from jaxops.ops.dropout import mask
from jaxops.ops.dropout.stages import Drop

_HASH_OPERATIONS = 120  # Twenty rounds of five, and the key's injections.


def _even_rows(mask_shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, int]:
    """Where the last run of axes with evenly spaced rows of the mask begins, and their spacing."""
    first, rows, step = len(block) - 1, 1, 0
    for axis in reversed(range(first)):
        stride = 0 if mask_shape[axis] == 1 else math.prod(mask_shape[axis + 1 : -1])
        if rows == 1:
            step = stride
        elif block[axis] != 1 and stride != step * rows:
            break
        first, rows = axis, rows * block[axis]
    return first, step


def _dropout(run: RunSweep, stage: Drop, operands: Arrays) -> Arrays:
    x, key, rank = operands["x"], operands["key"], len(stage.mask_shape)
    examples, block = x.shape[:-rank], x.shape[-rank:]
    first, row_step = _even_rows(stage.mask_shape, block)
    corners = (*block[:first], *[1] * (rank - first))
    shape = math.prod(examples + corners), math.prod(block[first:-1]), block[-1]

    def per_batch(value: Array) -> Array:
        return jnp.broadcast_to(value, examples + corners).reshape(shape[0], 1, 1)

    words = [mask.per_example(word, rank) for word in (key[..., 0], key[..., 1], operands["threshold"])]
    words += mask.positions(stage.mask_shape, corners, operands["origin"])
    width, row_step = stage.mask_shape[-1], row_step % 2**32
    # If column 0 starts one of the mask's groups, a tile holds all four users of each hash. Shards are equal,
    # so each starts at a multiple of its own width.
    is_aligned = width > 1 and (block[-1] == width or block[-1] % LANES == 0)
    sweep = Sweep(
        name=stage.name,
        shape=shape,
        operands={"x": x.reshape(shape), "scale": per_batch(mask.per_example(operands["scale"], rank))},
        formula=lambda tiles: {"out": jnp.where(tiles["keep"], tiles["x"] * tiles["scale"], 0)},
        results=stage.dtypes,
        mask=Mask(
            functools.partial(_keep_each, row_step, width == 1),
            functools.partial(_keep_four, row_step) if is_aligned else None,
            _HASH_OPERATIONS,
        ),
        why_slower=None if is_aligned else "these columns can't share the mask's hashes",
        mask_settings=jnp.concatenate([per_batch(word).astype(np.uint32) for word in words], -1),
    )
    return {"out": run(sweep)["out"].reshape(x.shape)}


def _keep_each(
    row_step: int, is_shared_by_columns: bool, settings: list[Array], row: Array, column: Array
) -> Array:
    """Whether to keep the elements at these uint32 positions of a batch, with one hash for each."""
    key_0, key_1, threshold, first_row, first_column = settings
    column = column * np.uint32(not is_shared_by_columns) + first_column
    bits = mask.random_bits((key_0, key_1), row * np.uint32(row_step) + first_row, column)
    return _reaches(bits, threshold)


def _keep_four(row_step: int, settings: list[Array], row: Array, column: Array) -> list[Array]:
    """The same for these columns in each quarter of their group, with one hash for all four."""
    key_0, key_1, threshold, first_row, first_column = settings
    fields = mask.fields((key_0, key_1), row * np.uint32(row_step) + first_row, column + first_column)
    return [_reaches(bits, threshold) for bits in fields]


def _reaches(bits: Array, threshold: Array) -> Array:
    return bits.astype(np.int32) >= threshold.astype(np.int32)  # TPUs compare only signed integers.


KERNELS = {Drop: (Swept(_dropout),)}
