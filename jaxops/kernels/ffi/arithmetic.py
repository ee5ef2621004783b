"""The backward of mixed-dtype arithmetic on the CPU."""

import itertools
import math

from jaxops.kernels.elementwise_stages import ArithmeticBackward
from jaxops.kernels.ffi.call import call, why_not_dtypes, why_too_small
from jaxops.kernels.stage import Arrays, Avals, Kernel

Shapes = dict[str, tuple[int, ...]]


def _shapes(stage: ArithmeticBackward, operands: Avals) -> Shapes:
    """Of the operands and the results."""
    full = operands["dout"].shape

    def summed(result: str) -> tuple[int, ...]:
        return tuple(
            1 if axis in stage.summed_axes(result) else size for axis, size in enumerate(full, -len(full))
        )

    return {name: operand.shape for name, operand in operands.items()} | {
        name: summed(name) for name in stage.results
    }


def _merged(shapes: Shapes) -> Shapes:
    """Merges neighbouring axes that broadcast alike, which makes the rows as long as they can be."""
    axes = [axis for axis, size in enumerate(shapes["dout"]) if size != 1]
    runs = itertools.groupby(axes, lambda axis: [shape[axis] == 1 for shape in shapes.values()])
    groups = [list(run) for _, run in runs] or [[]]
    return {
        name: tuple(math.prod(shape[axis] for axis in group) for group in groups)
        for name, shape in shapes.items()
    }


def _backward(stage: ArithmeticBackward, operands: Arrays) -> Arrays:
    shapes = _shapes(stage, operands)
    merged = _merged(shapes)
    results = call(
        "jaxops_arithmetic_backward",
        {name: operand.reshape(merged[name]) for name, operand in operands.items()},
        {name: (merged[name], dtype) for name, dtype in stage.result_dtypes},
        op=stage.op,
    )
    return {name: result.reshape(shapes[name]) for name, result in results.items()}


def _why_slower(stage: ArithmeticBackward, operands: Avals) -> str | None:
    if len(stage.results) == 1 and not stage.summed_axes(*stage.results):
        return "XLA can fuse one gradient with no sum into its neighbours"
    shape = _merged(_shapes(stage, operands))["dout"]
    return why_too_small(math.prod(shape), shape[-1])


BACKWARD = Kernel(_backward, why_not_dtypes, _why_slower)
