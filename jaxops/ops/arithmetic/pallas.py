"""The backward of mixed-dtype arithmetic as a sweep: both gradients and their sums in one pass."""

import math

import jax.numpy as jnp
from jax import Array

from jaxops.backends.pallas.device import RunSweep, Swept
from jaxops.backends.pallas.sweep import COLS, ROWS, Sweep
from jaxops.backends.stage import Arrays
from jaxops.ops.arithmetic.stages import ArithmeticBackward, terms, why_nothing_to_fuse


def _first_row_axis(full: tuple[int, ...], shapes: list[tuple[int, ...]]) -> int:
    """The rows are the longest run of axes, just before the last, that broadcast alike."""
    first, patterns = len(full) - 1, set()
    for axis in reversed(range(first)):
        if full[axis] != 1:
            patterns.add(tuple(shape[axis] == 1 for shape in shapes))
        if len(patterns) > 1:
            break
        first = axis
    return first


def _backward(run: RunSweep, stage: ArithmeticBackward, operands: Arrays) -> Arrays:
    wanted = stage.shapes(operands)
    shapes = {name: shape or (1,) for name, shape in wanted.items()}
    full = shapes["dout"]
    first = _first_row_axis(full, list(shapes.values()))
    batch = full[:first]

    def view(shape: tuple[int, ...]) -> tuple[int, int, int]:
        return math.prod(shape[:first]), math.prod(shape[first:-1]), shape[-1]

    def operand(name: str) -> Array:
        array = operands[name].reshape(shapes[name])
        if math.prod(array.shape[:first]) != 1:
            array = jnp.broadcast_to(array, batch + array.shape[first:])
        return array.reshape(view(array.shape))

    def formula(tiles: Arrays) -> Arrays:
        lazy = terms(stage.op, **tiles)
        return {name: lazy[name]() for name in stage.results}

    summed = [name for name in stage.results if shapes[name] != full]
    sweep = Sweep(
        name=stage.name,
        shape=view(full),
        operands={name: operand(name) for name in operands},
        formula=formula,
        results={name: dtype for name, dtype in stage.result_dtypes if name not in summed},
        sums={name: tuple(axis for axis in (ROWS, COLS) if view(shapes[name])[axis] == 1) for name in summed},
    )
    results = run(sweep)
    for name in summed:
        shared = tuple(axis for axis in range(first) if shapes[name][axis] == 1)
        results[name] = results[name].reshape(batch + shapes[name][first:]).sum(shared)
    return {name: results[name].reshape(wanted[name]).astype(dtype) for name, dtype in stage.result_dtypes}


KERNELS = {ArithmeticBackward: (Swept(_backward, why_nothing_to_fuse),)}
