"""The norms on the CPU."""

import math

import numpy as np

from jaxops.backends.native.call import call, why_not_dtypes, why_too_small
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.ops.norm.stages import PARAMETERS, NormBackward, NormForward, NormStage

# From `python -m bench`: XLA is faster on shorter rows, unless they fill the kernels' vectors exactly.
_SHORT_ROW, _VECTOR = 48, 32


def _shape(name: str, rows: tuple[int, ...], cols: int) -> tuple[int, ...]:
    if name == "epsilon":
        return (1,)
    return (cols,) if name in PARAMETERS else rows if name in ("mean", "rstd") else (*rows, cols)


def _norm(stage: NormStage, operands: Arrays) -> Arrays:
    rows, cols = operands["x"].shape[:-1], operands["x"].shape[-1]
    flat = (math.prod(rows),)
    results = call(
        f"jaxops_{stage.name}",
        {name: operand.reshape(_shape(name, flat, cols)) for name, operand in operands.items()},
        {name: (_shape(name, flat, cols), dtype) for name, dtype in stage.result_dtypes},
        scale_offset=np.float32(stage.scale_offset),
        epsilon=np.float32(stage.epsilon if isinstance(stage, NormForward) else 0),
    )
    return {name: result.reshape(_shape(name, rows, cols)) for name, result in results.items()}


def _why_slower(stage: NormStage, operands: Avals) -> str | None:
    if (cols := operands["x"].shape[-1]) < _SHORT_ROW and cols != _VECTOR:
        return f"rows of {cols} elements leave too much of a vector empty"
    return why_too_small(math.prod(operands["x"].shape))


KERNELS = dict.fromkeys((NormForward, NormBackward), (Kernel(_norm, why_not_dtypes, _why_slower),))
