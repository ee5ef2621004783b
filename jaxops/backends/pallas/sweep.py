"""One pass over arrays of shape [batch, rows, cols], tile by tile, with sums on the way."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.stage import Arrays

ROWS, COLS = 1, 2
LANES = 128
LONGEST_AXIS = 2**31 - 2**20  # Indices have 32 bits, and a block may hang over the end.
SweepShape = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Mask:
    """A boolean tile that is computed from its uint32 rows and columns, and a few words for each batch."""

    each: Callable[[list[Array], Array, Array], Array]
    # If there is one: for columns in the first quarter of their LANES, the mask in all four quarters.
    quarters: Callable[[list[Array], Array, Array], list[Array]] | None
    operations: int  # Of one call of either.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """`formula` maps float32 tiles of the operands to float32 tiles of the results and the terms of the sums.

    With a `mask`, it also gets the tile "keep". The arrays named in `paired` have one more axis, of size 2,
    just before `pair_axis`, and their tiles come and go as pairs.
    """

    name: str
    shape: SweepShape
    operands: Arrays  # Each axis has its full size, or 1.
    formula: Callable[[dict[str, Any]], Mapping[str, Any]]
    results: Mapping[str, np.dtype] = dataclasses.field(default_factory=dict)
    # Each is summed over ROWS, COLS, both or neither, and comes back in float32.
    sums: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    paired: tuple[str, ...] = ()
    pair_axis: int = COLS
    mask: Mask | None = None
    mask_settings: Array | None = None  # The mask's words: [batch, 1, count], in uint32.
    why_slower: str | None = None  # Than XLA, on any device, for a reason that only the op knows.

    def full_shape(self, name: str, multiples: tuple[int, int] = (1, 1)) -> tuple[int, ...]:
        """With the rows and columns rounded up to `multiples`."""
        shape = [size + -size % step for size, step in zip(self.shape, (1, *multiples), strict=True)]
        if name in self.paired:
            shape.insert(self.pair_axis, 2)
        return tuple(shape)

    def padded(self, name: str, multiples: tuple[int, int]) -> Array:
        sizes = zip(self.full_shape(name), self.full_shape(name, multiples), strict=True)
        return jnp.pad(self.operands[name], [(0, after - before) for before, after in sizes])

    def trimmed(self, name: str, multiples: tuple[int, int], result: Array) -> Array:
        return result.reshape(self.full_shape(name, multiples))[tuple(map(slice, self.full_shape(name)))]

    def spans(self, name: str) -> tuple[bool, bool]:
        """Whether an operand varies along the rows, and along the columns."""
        if name in self.paired:
            return True, True
        _, rows, cols = self.operands[name].shape
        if rows * cols == 1 < self.shape[ROWS] * self.shape[COLS]:
            return False, False
        return rows == self.shape[ROWS], cols == self.shape[COLS]

    @property
    def streamed(self) -> Arrays:
        """The operands that vary along both. The others are small."""
        return {name: operand for name, operand in self.operands.items() if all(self.spans(name))}

    def finish(self, name: str, partial: Array) -> Array:
        """Adds up a kernel's partial sums, of which it leaves one for each block, in a fixed order."""
        kept = (
            slice(None) if axis in self.sums[name] else slice(size) for axis, size in enumerate(self.shape)
        )
        return partial[tuple(kept)].sum(self.sums[name], keepdims=True)

    def of_nothing(self) -> Arrays:
        """The results of an empty sweep."""
        results = {name: jnp.zeros(self.full_shape(name), dtype) for name, dtype in self.results.items()}
        return results | {name: self.finish(name, jnp.zeros(self.shape, np.float32)) for name in self.sums}


def matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Keeps the last axis whole: on a TPU, any other reshape is a copy."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])
