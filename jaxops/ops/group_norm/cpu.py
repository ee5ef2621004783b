"""Batch and group norms on the CPU: one custom call for both passes over memory."""

import math

import numpy as np

from jaxops.backends.native.call import call, why_not_dtypes, why_too_small
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.group_norm.stages import STATISTICS, GroupNormBackward, GroupNormForward, GroupNormStage
from jaxops.ops.norm.stages import PARAMETERS

_LARGE = ("x", "residual", "out", "dx", "dresidual", "dout")


def _norm(stage: GroupNormStage, operands: Arrays) -> Arrays:
    norm, (*axes, channels), is_forward = stage.norm, operands["x"].shape, isinstance(stage, GroupNormForward)
    examples, rows = axes[: len(axes) - norm.row_rank], axes[len(axes) - norm.row_rank :]

    shapes = dict.fromkeys(_LARGE, operands["x"].shape) | dict.fromkeys(PARAMETERS, (channels,))
    flat = math.prod(examples), norm.groups
    dtypes = dict.fromkeys(STATISTICS if is_forward else (), FLOAT32) | stage.dtypes
    results = call(
        f"jaxops_group_norm_{'forward' if is_forward else 'backward'}",
        {
            name: x if name in _LARGE else x.astype(FLOAT32).reshape(shapes.get(name, flat))
            for name, x in operands.items()
        },
        {
            name: (shapes.get(name, flat), dtype if name in _LARGE else FLOAT32)
            for name, dtype in dtypes.items()
        },
        examples=flat[0],
        rows=math.prod(rows),
        groups=norm.groups,
        epsilon=np.float32(norm.epsilon),
        activation=norm.activation or "identity",
    )
    return {
        name: results[name].reshape(shapes.get(name, (*examples, norm.groups))).astype(dtype)
        for name, dtype in stage.result_dtypes
    }


def _why_unsupported(stage: GroupNormStage, operands: Avals) -> str | None:
    if stage.norm.across:
        return "its statistics are summed across devices"
    return "x is empty" if 0 in operands["x"].shape else why_not_dtypes(stage, operands)


def _why_slower(stage: GroupNormStage, operands: Avals) -> str | None:
    return why_too_small(math.prod(operands["x"].shape))


KERNELS = dict.fromkeys(
    (GroupNormForward, GroupNormBackward), (Kernel(_norm, _why_unsupported, _why_slower),)
)
