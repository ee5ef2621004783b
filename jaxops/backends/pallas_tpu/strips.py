"""A strip of a sweep's block: where it is, and how it is read and written."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops.backends.pallas.sweep import LANES, Mask, Sweep
from jaxops.backends.pallas_tpu.blocks import STRIP, Blocks

_QUARTER = LANES // 4


@dataclasses.dataclass(frozen=True)
class Strip:
    sweep: Sweep
    blocks: Blocks
    corner: tuple[Array, Array]  # The block's, in the array.
    row: Array  # In the block.
    col: int

    @property
    def shape(self) -> tuple[int, int]:
        return STRIP, min(self.blocks.strip_cols, self.blocks.cols - self.col)

    @property
    def rows(self) -> Any:
        return pl.ds(pl.multiple_of(self.row, STRIP), STRIP)

    def _windows(self, name: str) -> list[tuple[Any, ...]]:
        width = self.shape[1]
        if self.blocks.folded:
            return [(pl.ds(pl.multiple_of(self.row * LANES, STRIP * LANES), STRIP * LANES),)]
        if name not in self.sweep.paired:
            return [(self.rows, pl.ds(self.col, width))]
        if self.blocks.side_by_side:
            return [(self.rows, pl.ds(half * self.blocks.cols + self.col, width)) for half in (0, 1)]
        return [(half, self.rows, pl.ds(self.col, width)) for half in (0, 1)]

    def load(self, name: str, ref: Any) -> Any:
        spans_rows, spans_cols = self.sweep.spans(name)
        if spans_rows and spans_cols:
            tiles = [ref[window].astype(np.float32).reshape(self.shape) for window in self._windows(name)]
            return tiles if name in self.sweep.paired else tiles[0]
        return jnp.broadcast_to(ref[self.rows, :] if spans_rows else ref[...], self.shape)

    def store(self, name: str, ref: Any, value: Any) -> None:
        tiles = value if name in self.sweep.paired else [value]
        for window, tile in zip(self._windows(name), tiles, strict=True):
            ref[window] = (tile.ravel() if self.blocks.folded else tile).astype(ref.dtype)

    def _positions(self, row: Array, col: Array) -> tuple[Array, Array]:
        row, col = row + (self.corner[0] + self.row), col + (self.corner[1] + self.col)
        return (row * 0, row * LANES + col) if self.blocks.folded else (row, col)

    def inside(self, terms: Array) -> Array:
        """Past the array's edge a block holds anything, NaN included."""
        _, rows, cols = self.sweep.shape
        if not self.blocks.folded and rows % self.blocks.rows == 0 and cols % self.blocks.cols == 0:
            return terms
        row, col = self._positions(*_iotas(self.shape))
        return jnp.where((row < rows) & (col < cols), terms, 0)

    def keep(self, mask: Mask, settings: list[Array]) -> Array:
        if not mask.quarters:
            row, col = self._positions(*_iotas(self.shape))
            return mask.each(settings, row.astype(np.uint32), col.astype(np.uint32))
        groups = [self._keep_group(mask.quarters, settings, col) for col in range(0, self.shape[1], LANES)]
        return jnp.concatenate(groups, 1) != 0

    def _keep_group(self, quarters: Any, settings: list[Array], first_col: int) -> Array:
        """Each quarter of the lanes works for a quarter of the rows, and then they trade their results."""
        row, lane = _iotas((STRIP // 4, LANES))
        quarter = lane >> 5
        row, col = self._positions(row + quarter * (STRIP // 4), lane + first_col)
        kept = quarters(settings, row.astype(np.uint32), col.astype(np.uint32))
        bits = sum(jnp.where(keep, 1 << field, 0) for field, keep in enumerate(kept)) << (4 * quarter)
        for shift in (_QUARTER, 2 * _QUARTER):
            bits |= pltpu.roll(bits, shift, 1)
        return jnp.concatenate([(bits >> (4 * part + quarter)) & 1 for part in range(4)], 0)


def _iotas(shape: tuple[int, int]) -> tuple[Array, Array]:
    return lax.broadcasted_iota(np.int32, shape, 0), lax.broadcasted_iota(np.int32, shape, 1)
