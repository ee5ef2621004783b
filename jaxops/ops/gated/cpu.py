"""The gated activations on the CPU."""

import math

from jaxops.backends.native.call import call, why_not_dtypes, why_too_small
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.ops.gated.stages import GatedBackward, GatedForward, GluBackward, GluForward


def _gated(stage: GatedForward | GatedBackward, operands: Arrays) -> Arrays:
    shape, size = operands["gate"].shape, operands["gate"].size
    results = call(
        f"jaxops_{stage.name}",
        {name: operand.ravel() for name, operand in operands.items()},
        {name: ((size,), dtype) for name, dtype in stage.result_dtypes},
        size=size,
        activation=stage.activation,
    )
    return {name: result.reshape(shape) for name, result in results.items()}


def _why_gated_is_slower(stage: GatedForward | GatedBackward, operands: Avals) -> str | None:
    return why_too_small(math.prod(operands["gate"].shape))


def _matrix(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """The rows and columns of each half of x."""
    return math.prod(shape[:axis]), math.prod(shape[axis:]) // 2


def _glu(stage: GluForward | GluBackward, operands: Arrays) -> Arrays:
    shape = list(operands["x"].shape)
    rows, cols = _matrix(operands["x"].shape, stage.axis)
    flat = dict.fromkeys(("x", "dx"), (rows, 2, cols)) | dict.fromkeys(("out", "dout"), (rows, cols))
    results = call(
        f"jaxops_{stage.name}",
        {name: operand.reshape(flat[name]) for name, operand in operands.items()},
        {name: (flat[name], dtype) for name, dtype in stage.result_dtypes},
        rows=rows,
        cols=cols,
        activation=stage.activation,
    )
    if isinstance(stage, GluForward):
        shape[stage.axis] //= 2
    return {name: result.reshape(shape) for name, result in results.items()}


def _why_glu_is_slower(stage: GluForward | GluBackward, operands: Avals) -> str | None:
    return why_too_small(math.prod(operands["x"].shape) // 2)


_GATED = Kernel(_gated, why_not_dtypes, _why_gated_is_slower)
_GLU = Kernel(_glu, why_not_dtypes, _why_glu_is_slower)
KERNELS = {GatedForward: (_GATED,), GatedBackward: (_GATED,), GluForward: (_GLU,), GluBackward: (_GLU,)}
