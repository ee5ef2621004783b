"""The backward of mixed-dtype arithmetic on the CPU."""

import itertools
import math

from jaxops.backends.native.call import call, why_not_dtypes, why_too_small
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.arithmetic.stages import ArithmeticBackward, why_nothing_to_fuse

FoldedShapes = dict[str, tuple[int, ...]]
# From `python -m bench --sweep`. XLA's float32 sums are slow on rows shorter than a vector.
_XLA_VECTOR, _LONG_ROW = 8, 512
_SMALLEST_ARRAY = 8192  # There is less to save for each element than in the other ops.


def _merged(shapes: FoldedShapes) -> FoldedShapes:
    """Merges neighbouring axes that broadcast alike, which makes the rows as long as they can be."""
    axes = [axis for axis, size in enumerate(shapes["dout"]) if size != 1]
    runs = itertools.groupby(axes, lambda axis: [shape[axis] == 1 for shape in shapes.values()])
    groups = [list(run) for _, run in runs] or [[]]
    return {
        name: tuple(math.prod(shape[axis] for axis in group) for group in groups)
        for name, shape in shapes.items()
    }


def _backward(stage: ArithmeticBackward, operands: Arrays) -> Arrays:
    shapes = stage.shapes(operands)
    merged = _merged(shapes)
    results = call(
        "jaxops_arithmetic_backward",
        {name: operand.reshape(merged[name]) for name, operand in operands.items()},
        {name: (merged[name], dtype) for name, dtype in stage.result_dtypes},
        op=stage.op,
    )
    return {name: result.reshape(shapes[name]) for name, result in results.items()}


def _why_float32_is_slower(stage: ArithmeticBackward, operands: Avals) -> str | None:
    cols = _merged(stage.shapes(operands))["dout"][-1]
    if stage.all_dtypes(operands) != {FLOAT32} or cols < _XLA_VECTOR:
        return None
    if stage.op in ("add", "subtract"):
        return "a float32 sum has no conversions to save"
    if stage.op == "multiply" and cols < _LONG_ROW:
        return f"float32 rows of under {_LONG_ROW} elements don't repay taking one pass"
    return None


def _why_slower(stage: ArithmeticBackward, operands: Avals) -> str | None:
    return (
        why_nothing_to_fuse(stage, operands)
        or why_too_small(math.prod(operands["dout"].shape), _SMALLEST_ARRAY)
        or _why_float32_is_slower(stage, operands)
    )


KERNELS = {ArithmeticBackward: (Kernel(_backward, why_not_dtypes, _why_slower),)}
