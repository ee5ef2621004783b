"""A sweep's tile: where it is, and how it lies in a warpgroup's registers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.backends.pallas.sweep import LANES, Mask, Sweep
from jaxops.backends.pallas_gpu.launch import load, store

TILE = (32, LANES)
# A thread holds 8 neighbours, which is 16 bytes or more, in each quarter of a row. So it has all four
# elements of one of a mask's `quarters`, and a row's sum needs only two shuffles.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((32, 32), (8, 32), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
_COLUMN_FOR_EACH_THREAD = plgpu.Layout.TILED(
    plgpu.Tiling(((1, LANES), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def column_sums(tile: Array) -> Array:
    """Through shared memory, since Mosaic can't add vectors of 8 across warps."""

    def through(smem: Any) -> Array:
        store(smem, tile)
        return load(smem, TILE, _COLUMN_FOR_EACH_THREAD).sum(0)

    return pl.run_scoped(through, plgpu.SMEM(TILE, np.float32))


def splat(value: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast(value, TILE), LAYOUT)


@dataclasses.dataclass(frozen=True)
class TilePosition:
    """A folded sweep has one long row, which is cut into rows of LANES."""

    sweep: Sweep
    folded: bool
    batch: Array
    row: Array
    col: Array

    @property
    def rows(self) -> Any:
        return pl.ds(self.row, TILE[0])

    @property
    def cols(self) -> Any:
        return pl.ds(self.col, TILE[1])

    def batch_of(self, ref: Any) -> Any:
        return self.batch if ref.shape[0] > 1 else 0

    def _positions(self, shape: tuple[int, int]) -> tuple[Array, Array]:
        row, col = (plgpu.broadcasted_iota(np.int32, shape, axis, layout=LAYOUT) for axis in (0, 1))
        row, col = row + self.row, col + self.col
        return (row * 0, row * LANES + col) if self.folded else (row, col)

    def small_operand(self, name: str, ref: Any) -> Array:
        spans_rows, spans_cols = self.sweep.spans(name)
        if not spans_rows and not spans_cols:
            return splat(ref[self.batch_of(ref), 0])
        axis, window = (0, self.rows) if spans_rows else (1, self.cols)
        vector = plgpu.load(
            ref.at[self.batch_of(ref), window], layout=LAYOUT.reduce(1 - axis), optimized=False
        )
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, TILE, (axis,)), LAYOUT)

    def keep(self, mask: Mask, settings: list[Array]) -> Array:
        positions = self._positions((TILE[0], LANES // 4) if mask.quarters else TILE)
        row, col = (position.astype(np.uint32) for position in positions)
        if mask.quarters:
            return jnp.concatenate(mask.quarters(settings, row, col), 1)
        return mask.each(settings, row, col)

    def inside(self, terms: Array) -> Array:
        """Past the array's edge the formula sees zeros or stale values, and may make NaN of them."""
        _, rows, cols = self.sweep.shape
        if not self.folded and rows % TILE[0] == 0 and cols % TILE[1] == 0:
            return terms
        row, col = self._positions(TILE)
        return jnp.where((row < rows) & (col < cols), terms, 0)
