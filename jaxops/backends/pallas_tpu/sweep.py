"""Runs a sweep. Pallas double-buffers the blocks, and each leaves its own partial sums."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops.backends.pallas.sweep import COLS, LANES, ROWS, Sweep
from jaxops.backends.pallas_tpu.blocks import STRIP, Blocks, blocks_of, row_sums, spec
from jaxops.backends.pallas_tpu.launch import launch
from jaxops.backends.pallas_tpu.strips import Strip
from jaxops.backends.stage import Arrays, Refs


def _body(sweep: Sweep, blocks: Blocks, refs: Refs, *scratch: Any) -> None:
    across = dict(zip(row_sums(sweep), scratch, strict=True))
    corner = pl.program_id(1) * blocks.rows, pl.program_id(2) * blocks.cols
    settings = [refs["mask"][0, word] for word in range(refs["mask"].shape[1])] if sweep.mask else []

    def advance(step: Array, totals: Arrays) -> Arrays:
        for col in range(0, blocks.cols, blocks.strip_cols):  # Only pairs, which have no sums, need several.
            strip = Strip(sweep, blocks, corner, step * STRIP, col)
            tiles = {name: strip.load(name, refs[name]) for name in sweep.operands}
            if sweep.mask:
                tiles["keep"] = strip.keep(sweep.mask, settings)
            values = sweep.formula(tiles)
            for name in sweep.results:
                strip.store(name, refs[name], values[name])
        for name, lanes in across.items():
            terms = strip.inside(values[name])
            lanes[strip.rows, :] = sum(terms[:, col : col + LANES] for col in range(0, blocks.cols, LANES))
        return {name: total + strip.inside(values[name]) for name, total in totals.items()}

    zeros = {
        name: jnp.zeros((STRIP, blocks.cols), np.float32) for name, axes in sweep.sums.items() if ROWS in axes
    }
    for name, total in lax.fori_loop(0, blocks.rows // STRIP, advance, zeros).items():
        refs[name][...] = total.sum(0, keepdims=True)
    for name, lanes in across.items():  # As a row: in memory, a column takes LANES times its size.
        refs[name][...] = lanes[...].T.sum(0, keepdims=True)


def _streamed(sweep: Sweep, blocks: Blocks, name: str, batch: int) -> tuple[tuple[int, ...], Any]:
    """The shape in which the kernel takes an operand or result, and its blocks."""
    _, rows, cols = sweep.shape
    if blocks.folded:
        return (cols,), pl.BlockSpec((blocks.rows * LANES,), lambda batch, row, col: (row,))
    if name in sweep.paired and blocks.side_by_side:
        return (batch, rows, 2 * cols), spec(batch > 1, blocks.rows, 2 * cols)
    shape = (batch, *sweep.full_shape(name)[1:])
    return shape, spec(batch > 1, blocks.rows, blocks.cols, name in sweep.paired)


def _small(sweep: Sweep, blocks: Blocks, name: str) -> tuple[Array, Any]:
    array, (spans_rows, spans_cols) = sweep.operands[name].astype(np.float32), sweep.spans(name)
    sizes = blocks.rows if spans_rows else None, blocks.cols if spans_cols else None
    return array, spec(len(array) > 1, *sizes)


def _partial_sums(blocks: Blocks, axes: tuple[int, ...]) -> tuple[tuple[int, ...], Any]:
    batch, down, across = blocks.grid
    if ROWS in axes:
        block = pl.BlockSpec((None, None, 1, blocks.cols), lambda batch, row, col: (batch, row, 0, col))
        return (batch, down, 1, across * blocks.cols), block
    block = pl.BlockSpec((None, None, 1, blocks.rows), lambda batch, row, col: (batch, col, 0, row))
    return (batch, across, 1, down * blocks.rows), block


def _with_halves_apart(sweep: Sweep) -> Arrays:
    operands = {name: a.swapaxes(1, 2) if name in sweep.paired else a for name, a in sweep.operands.items()}
    results = run(dataclasses.replace(sweep, operands=operands, pair_axis=ROWS))
    return {name: a.swapaxes(1, 2) if name in sweep.paired else a for name, a in results.items()}


def run(sweep: Sweep) -> Arrays:
    blocks, operands, results, specs = blocks_of(sweep), {}, {}, {}
    if sweep.paired and sweep.pair_axis == COLS and not blocks.side_by_side:
        return _with_halves_apart(sweep)
    for name, array in sweep.operands.items():
        if name in sweep.streamed:
            shape, specs[name] = _streamed(sweep, blocks, name, len(array))
            operands[name] = array.reshape(shape)
        else:
            operands[name], specs[name] = _small(sweep, blocks, name)
    if sweep.mask_settings is not None:
        operands["mask"] = sweep.mask_settings
        block = (None, *sweep.mask_settings.shape[1:])
        specs["mask"] = pl.BlockSpec(block, lambda batch, row, col: (batch, 0, 0), memory_space=pltpu.SMEM)
    for name, dtype in sweep.results.items():
        shape, specs[name] = _streamed(sweep, blocks, name, sweep.shape[0])
        results[name] = jax.ShapeDtypeStruct(shape, dtype)
    for name, axes in sweep.sums.items():
        shape, specs[name] = _partial_sums(blocks, axes)
        results[name] = jax.ShapeDtypeStruct(shape, np.float32)

    size, cost = math.prod(sweep.shape), _cost_of_one_element(sweep)
    values = launch(
        sweep.name,
        functools.partial(_body, sweep, blocks),
        operands,
        results,
        specs,
        grid=blocks.grid,
        semantics=("parallel",) * 3,
        flops=size * cost.flops,
        transcendentals=size * cost.transcendentals,
        bytes_accessed=sum(array.size * array.dtype.itemsize for array in (operands | results).values()),
        scratch=(pltpu.VMEM((blocks.rows, LANES), np.float32),) * len(row_sums(sweep)),
    )
    return {name: values[name].reshape(sweep.full_shape(name)) for name in sweep.results} | {
        name: sweep.finish(name, values[name][:, :, 0] if ROWS in axes else values[name][:, :, 0].mT)
        for name, axes in sweep.sums.items()
    }


def _cost_of_one_element(sweep: Sweep) -> Any:
    one = jax.ShapeDtypeStruct((), np.float32)
    tiles = {name: [one, one] if name in sweep.paired else one for name in sweep.operands}
    cost = pl.estimate_cost(
        sweep.formula, tiles | {"keep": jax.ShapeDtypeStruct((), bool)} if sweep.mask else tiles
    )
    masking = sweep.mask.operations // (4 if sweep.mask.quarters else 1) if sweep.mask else 0
    return dataclasses.replace(cost, flops=cost.flops + len(sweep.sums) + masking)
