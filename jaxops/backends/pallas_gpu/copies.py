"""Moves a sweep's tiles between global and shared memory with the copy engine.

A matrix's tile may hang over its edge: reads there give zeros, and writes are dropped. A folded tile is
copied as a plain run of bytes, which must stay in bounds and end on 16 bytes, so the last one is special.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.backends.pallas_gpu.grid import VECTOR
from jaxops.backends.pallas_gpu.tiles import TILE, TilePosition

_SIZE = math.prod(TILE)
_LONGEST_CLIPPED_COPY = 256


def arrivals(folded: bool) -> int:
    """How often `fetch` arrives at its barrier for each tile."""
    return 2 if folded else 1


def _window(place: TilePosition, name: str, gmem: Any, half: int, rows: Any, cols: Any) -> Any:
    if gmem.ndim == 1:
        return gmem.at[cols]
    index = [place.batch_of(gmem), rows, cols]
    if name in place.sweep.paired:
        index.insert(place.sweep.pair_axis, half)
    return gmem.at[tuple(index)]


def _folded(place: TilePosition, gmem: Any, move: Callable[[Any, int], None]) -> None:
    """Calls `move(start, length)` with a static length."""
    start, (whole, left) = place.row * TILE[1], divmod(gmem.shape[-1], _SIZE)
    if whole:
        pl.when(start < whole * _SIZE)(lambda: move(start, _SIZE))
    if left:
        pl.when(start == whole * _SIZE)(lambda: move(start, left))


def fetch(place: TilePosition, name: str, gmem: Any, half: int, tile: Any, barrier: Any) -> None:
    window = functools.partial(_window, place, name, gmem, half)
    copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=barrier)

    def move(start: Any, length: int) -> None:
        head, tail = (length - 1) // _LONGEST_CLIPPED_COPY * _LONGEST_CLIPPED_COPY, _LONGEST_CLIPPED_COPY
        if head:
            in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            copy(window(0, pl.ds(start, head)), tile.at[pl.ds(0, head)], oob_mode=in_bounds)
        else:
            plgpu.barrier_arrive(barrier)
        copy(window(0, pl.ds(start + head, tail)), tile.at[pl.ds(head, tail)])

    if place.folded:
        _folded(place, gmem, move)
    else:
        copy(window(place.rows, place.cols), tile)


def send(place: TilePosition, name: str, gmem: Any, half: int, tile: Any) -> None:
    """The caller commits the group of copies."""
    window = functools.partial(_window, place, name, gmem, half)
    copy = functools.partial(plgpu.copy_smem_to_gmem, commit_group=False)

    def move(start: Any, length: int) -> None:
        if head := length // VECTOR * VECTOR:
            copy(tile.at[pl.ds(0, head)], window(0, pl.ds(start, head)))
        for i in range(head, length):
            window(0, start + i)[...] = tile[i]

    if place.folded:
        _folded(place, gmem, move)
    else:
        copy(tile, window(place.rows, place.cols))
