"""Runs a sweep. Each block streams a column of tiles through shared memory."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxops.backends.pallas.sweep import LANES, ROWS, Sweep
from jaxops.backends.pallas_gpu import copies
from jaxops.backends.pallas_gpu.card import card
from jaxops.backends.pallas_gpu.grid import Grid, flattened, grid_of
from jaxops.backends.pallas_gpu.launch import launch, load, store
from jaxops.backends.pallas_gpu.tiles import LAYOUT, TILE, TilePosition, column_sums, splat
from jaxops.backends.stage import Arrays, Refs

_BARRIER_BYTES = 1024


def _slots(sweep: Sweep) -> int:
    """With several blocks on each multiprocessor, two keep enough bytes in flight. They may not fit."""
    dtypes = {name: array.dtype for name, array in sweep.streamed.items()}
    arrays = [*dtypes.items(), *sweep.results.items()]
    element = sum(np.dtype(dtype).itemsize * (1 + (name in sweep.paired)) for name, dtype in arrays)
    for_sums = 4 * any(ROWS in axes for axes in sweep.sums.values())
    return 2 if (2 * element + for_sums) * math.prod(TILE) + _BARRIER_BYTES <= card().shared_bytes else 1


def _body(sweep: Sweep, grid: Grid, refs: Refs, *, inputs: Refs, outputs: Refs, arrived: Any) -> None:
    block, slots = lax.axis_index("block"), _slots(sweep)
    rest, col_tile = lax.div(block, grid.col_tiles), lax.rem(block, grid.col_tiles)
    batch, chunk = lax.div(rest, grid.chunks), lax.rem(rest, grid.chunks)
    steps = jnp.minimum(grid.steps, grid.row_tiles - chunk * grid.steps)

    def place_of(step: Any) -> TilePosition:
        return TilePosition(
            sweep, grid.folded, batch, (chunk * grid.steps + step) * TILE[0], col_tile * TILE[1]
        )

    def fetch(step: Any, slot: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for name, smem in inputs.items():
                for half in range(smem.shape[1]):
                    copies.fetch(
                        place_of(step), name, refs[name], half, smem.at[slot, half], arrived.at[slot]
                    )

    def read(name: str, slot: Array) -> Any:
        smem = inputs[name]
        tiles = [load(smem.at[slot, half], TILE, LAYOUT).astype(np.float32) for half in range(smem.shape[1])]
        return tiles if name in sweep.paired else tiles[0]

    for slot in range(slots):
        fetch(slot, slot)
    top, small = place_of(0), [name for name in sweep.operands if name not in inputs]
    fixed = {name: top.small_operand(name, refs[name]) for name in small if not sweep.spans(name)[0]}
    settings = [refs["mask"][batch, word] for word in range(refs["mask"].shape[1])] if sweep.mask else []

    def advance(step: Array, totals: Arrays) -> Arrays:
        place, slot = place_of(step), lax.rem(step, slots)
        tiles = fixed | {name: place.small_operand(name, refs[name]) for name in small if name not in fixed}
        if sweep.mask:
            tiles["keep"] = place.keep(sweep.mask, settings)
        plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
        plgpu.barrier_wait(arrived.at[slot])
        values = sweep.formula(tiles | {name: read(name, slot) for name in inputs})
        for name, smem in outputs.items():
            for half, tile in enumerate(values[name] if name in sweep.paired else [values[name]]):
                store(smem.at[slot, half], tile.astype(smem.dtype))
        plgpu.commit_smem()  # Every thread has also read its inputs by now, so the slot can be refilled.
        for name, smem in outputs.items():
            for half in range(smem.shape[1]):
                copies.send(place, name, refs[name], half, smem.at[slot, half])
        plgpu.commit_smem_to_gmem_group()
        fetch(step + slots, slot)
        for name in sweep.sums:
            if name not in totals:
                store(refs[name].at[batch, col_tile, place.rows], place.inside(values[name]).sum(1))
        return {name: total + place.inside(values[name]) for name, total in totals.items()}

    zeros = {name: splat(np.float32(0)) for name, axes in sweep.sums.items() if ROWS in axes}
    for name, total in lax.fori_loop(0, steps, advance, zeros).items():
        store(refs[name].at[batch, chunk, top.cols], column_sums(total))
    plgpu.wait_smem_to_gmem(0)


def _operands(sweep: Sweep, grid: Grid) -> Arrays:
    padded = {name: sweep.padded(name, grid.multiples) for name in sweep.streamed}
    operands = {name: array.reshape(grid.view(array.shape)) for name, array in padded.items()}
    for name, array in sweep.operands.items():
        if name not in operands:  # Read straight from global memory, in whole tiles.
            vectors = array.reshape(len(array), -1).astype(np.float32)
            operands[name] = jnp.pad(
                vectors, [(0, 0), (0, -vectors.shape[1] % LANES * any(sweep.spans(name)))]
            )
    if sweep.mask_settings is not None:
        operands["mask"] = sweep.mask_settings[:, 0]
    return operands


def run(original: Sweep) -> Arrays:
    sweep = flattened(original)
    grid, batch, slots = grid_of(sweep), sweep.shape[0], _slots(sweep)
    results = {
        name: jax.ShapeDtypeStruct(grid.view(sweep.full_shape(name, grid.multiples)), dtype)
        for name, dtype in sweep.results.items()
    }
    down, across = (grid.chunks, grid.col_tiles * TILE[1]), (grid.col_tiles, grid.row_tiles * TILE[0])
    partials = {
        name: jax.ShapeDtypeStruct((batch, *(down if ROWS in axes else across)), np.float32)
        for name, axes in sweep.sums.items()
    }

    def buffers(arrays: Refs) -> Refs:
        tile = (math.prod(TILE),) if grid.folded else TILE
        return {
            name: plgpu.SMEM((slots, 1 + (name in sweep.paired), *tile), array.dtype)
            for name, array in arrays.items()
        }

    inputs = buffers(sweep.streamed)
    arrivals = copies.arrivals(grid.folded) * sum(smem.shape[1] for smem in inputs.values())
    arrived = plgpu.Barrier(num_arrivals=arrivals, num_barriers=slots)
    values = launch(
        sweep.name,
        functools.partial(_body, sweep, grid),
        _operands(sweep, grid),
        results | partials,
        grid=(batch * grid.chunks * grid.col_tiles,),
        grid_names=("block",),
        scratch_types={"inputs": inputs, "outputs": buffers(results), "arrived": arrived},
    )
    return {
        name: sweep.trimmed(name, grid.multiples, values[name]).reshape(original.full_shape(name))
        for name in results
    } | {
        name: sweep.finish(name, values[name] if ROWS in axes else values[name].mT)
        for name, axes in sweep.sums.items()
    }
