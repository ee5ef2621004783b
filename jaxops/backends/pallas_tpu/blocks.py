"""How a sweep is cut into blocks that fit VMEM."""

import dataclasses
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from jaxops.backends.pallas.device import why_tiles_are_empty
from jaxops.backends.pallas.sweep import COLS, LANES, ROWS, Sweep
from jaxops.backends.pallas_tpu.launch import VMEM_BUDGET

# A block is computed in strips, whose values stay in registers.
STRIP = 32
_WIDEST, _TALLEST = 512, 1024


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A folded sweep is a 1-D array, which the kernel cuts into rows of LANES."""

    folded: bool
    rows: int
    cols: int
    grid: tuple[int, int, int]
    # A block has whole rows of both halves of each pair, which lie side by side.
    side_by_side: bool

    @property
    def strip_cols(self) -> int:
        return min(self.cols, _WIDEST)


def even_block(size: int, largest: int, step: int) -> int:
    """The multiple of `step` that covers `size` in as few blocks as `largest` does, with least left over."""
    return pl.cdiv(size, pl.cdiv(size, largest) * step) * step


def row_sums(sweep: Sweep) -> list[str]:
    return [name for name, axes in sweep.sums.items() if ROWS not in axes]


def blocks_of(sweep: Sweep) -> Blocks:
    batch, rows, cols = sweep.shape
    folded = batch == rows == 1 and not sweep.paired and all(len(axes) == 2 for axes in sweep.sums.values())
    if folded:
        rows, cols = pl.cdiv(cols, LANES), LANES
    arrays = {name: array.dtype for name, array in sweep.streamed.items()} | dict(sweep.results)
    # Twice over for double buffering. A column, of an operand or of sums, takes a whole vector for each row.
    element = 2 * sum(
        np.dtype(dtype).itemsize * (1 + (name in sweep.paired)) for name, dtype in arrays.items()
    )
    columns = 2 * 4 * LANES * (len(sweep.operands) - len(sweep.streamed) + len(sweep.sums))
    side_by_side = (
        bool(sweep.paired)
        and sweep.pair_axis == COLS
        and cols % LANES == 0
        and STRIP * (cols * element + columns) <= VMEM_BUDGET
    )
    width = cols if side_by_side else even_block(cols, _WIDEST, LANES)
    step = LANES if row_sums(sweep) else STRIP  # Those are transposed, in whole tiles.
    height = min(VMEM_BUDGET // (width * element + columns) // step * step, _TALLEST)
    height = even_block(rows, height, step)
    return Blocks(folded, height, width, (batch, pl.cdiv(rows, height), pl.cdiv(cols, width)), side_by_side)


def spec(batched: bool, rows: int | None, cols: int | None, paired: bool = False) -> Any:
    """For a [batch, rows, cols] array. An axis given as None has size 1, and every block sees it."""
    pair = ((2,), (0,)) if paired else ((), ())
    return pl.BlockSpec(
        (None, *pair[0], rows or 1, cols or 1),
        lambda batch, row, col: (batch if batched else 0, *pair[1], row if rows else 0, col if cols else 0),
    )


def why_slower(sweep: Sweep) -> str | None:
    blocks, (_, rows, cols) = blocks_of(sweep), sweep.shape
    if sweep.paired and sweep.pair_axis != ROWS and not blocks.side_by_side:
        return f"halves of {cols} columns can't be tiled side by side without a copy"
    return None if blocks.folded else why_tiles_are_empty((rows, cols), (STRIP, LANES))
