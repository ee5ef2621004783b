"""Cuts the queries or the keys into blocks.

A last block that would overhang is moved back instead, and leaves out what the one before it has counted.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays

AxisOf = Callable[[str, Array], int | None]


@dataclasses.dataclass(frozen=True)
class Side:
    """The queries or the keys, in blocks."""

    length: int
    block: int
    axis_of: AxisOf

    @classmethod
    def of(cls, length: int, most: int, axis_of: AxisOf) -> "Side":
        return cls(length, min(length, 64 * math.ceil(length / math.ceil(length / most) / 64)), axis_of)

    @property
    def blocks(self) -> int:
        return math.ceil(self.length / self.block)

    def _start(self, index: Array) -> Array:
        return jnp.minimum(index * self.block, self.length - self.block)

    def cut(self, arrays: Arrays, index: Array) -> Arrays:
        return {
            name: array
            if (axis := self.axis_of(name, array)) is None
            else lax.dynamic_slice_in_dim(
                array, self._start(index), self.block, axis, allow_negative_indices=False
            )
            for name, array in arrays.items()
        }

    def leaving_out_repeats(self, tile: Arrays, index: Array, axis: int) -> Arrays:
        if self.length % self.block == 0:
            return tile
        shape = [1] * tile["keys"].ndim
        shape[axis] = self.block
        is_new = jnp.arange(self.block, dtype=np.int32).reshape(shape) >= index * self.block - self._start(
            index
        )
        return tile | {"is_new": is_new & tile.get("is_new", True)}

    def pasted(self, wholes: Arrays, parts: Arrays, index: Array) -> Arrays:
        return {
            name: parts[name]
            if (axis := self.axis_of(name, whole)) is None
            else lax.dynamic_update_slice_in_dim(
                whole, parts[name], self._start(index), axis % whole.ndim, allow_negative_indices=False
            )
            for name, whole in wholes.items()
        }
