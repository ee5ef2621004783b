"""How a sweep is cut into tiles and blocks, and the padding that the copy engine (TMA) needs."""

import dataclasses
import math

import numpy as np
from jax.experimental import pallas as pl

from jaxops.backends.pallas.device import why_tiles_are_empty
from jaxops.backends.pallas.sweep import COLS, LANES, LONGEST_AXIS, ROWS, Sweep
from jaxops.backends.pallas_gpu.card import card
from jaxops.backends.pallas_gpu.tiles import TILE

VECTOR = 8  # Copies start and end on 16 bytes.


@dataclasses.dataclass(frozen=True)
class Grid:
    """Each block takes `steps` tiles down a column."""

    folded: bool
    row_tiles: int
    col_tiles: int
    steps: int
    multiples: tuple[int, int]  # What the streamed arrays' rows and columns are padded to.

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.row_tiles, self.steps)

    def view(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An unpadded row goes as a 1-D array, since the strides of other axes need multiples of 16 bytes."""
        return shape[-1:] if self.multiples == (1, 1) else shape


def flattened(sweep: Sweep) -> Sweep:
    """As one long row, if nothing tells rows from columns. That fills every tile, whatever the width."""
    batch, rows, cols = sweep.shape
    alike = [len(set(sweep.spans(name))) == 1 for name in sweep.operands]
    alike += [len(axes) == 2 for axes in sweep.sums.values()]
    if (
        sweep.mask
        or (sweep.paired and sweep.pair_axis == COLS)
        or not all(alike)
        or rows * cols > LONGEST_AXIS
    ):
        return sweep
    operands = {name: array.reshape(*array.shape[:-2], 1, -1) for name, array in sweep.operands.items()}
    return dataclasses.replace(sweep, shape=(batch, 1, rows * cols), operands=operands)


def grid_of(sweep: Sweep) -> Grid:
    batch, rows, cols = sweep.shape
    folded = rows == 1 and all(len(axes) == 2 for axes in sweep.sums.values())
    multiples = _multiples(sweep, folded)
    if folded:
        rows, cols = pl.cdiv(cols, LANES), LANES
    row_tiles, col_tiles = pl.cdiv(rows, TILE[0]), pl.cdiv(cols, TILE[1])
    # Long blocks leave fewer partial sums, and many even out the last wave. But first every multiprocessor
    # gets two.
    share = batch * row_tiles * col_tiles // card().multiprocessors
    steps = int(np.clip(share // 16, np.clip(share // 2, 1, 4), 16))
    return Grid(folded, row_tiles, col_tiles, min(steps, row_tiles), multiples)


def _multiples(sweep: Sweep, folded: bool) -> tuple[int, int]:
    batch, _, cols = sweep.shape
    alone = batch == 1 and not sweep.paired
    if folded:
        return 1, 1 if alone else VECTOR
    # Where rows are exactly a tile apart, Mosaic stores a tile as one run of bytes, and clips it only at the
    # end of the whole array. The interpreter clips it along each axis, so no test of values would show this.
    width = pl.cdiv(cols, VECTOR) * VECTOR
    if sweep.paired and sweep.pair_axis != ROWS:
        return 1, LANES if 2 * width == LANES else VECTOR
    return TILE[0] if width == LANES and not alone else 1, VECTOR


def why_slower(sweep: Sweep) -> str | None:
    sweep = flattened(sweep)
    grid, (_, rows, cols) = grid_of(sweep), sweep.shape
    if rows % grid.multiples[0] or cols % grid.multiples[1]:
        return f"the copy engine can't tile {rows} rows of {cols} without a padded copy"
    return why_tiles_are_empty((rows, cols), (1, math.prod(TILE)) if grid.folded else TILE)
