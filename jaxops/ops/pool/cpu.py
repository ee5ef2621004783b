"""A max pool's gradient on the CPU."""

import math

import numpy as np

from jaxops.backends.native.call import call, why_not_dtypes
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.pool.stages import PoolAxis, PoolBackward

_POOLED_AXES = 3


def _pooled(stage: PoolBackward) -> range:
    """From the first axis that it pools to the last, counted from the end."""
    places = [place for place, axis in enumerate(stage.axes, -len(stage.axes)) if axis != PoolAxis()]
    return range(places[0], places[-1] + 1)


def _backward(stage: PoolBackward, operands: Arrays) -> Arrays:
    shape, out, pooled = operands["x"].shape, operands["dout"].shape, _pooled(stage)
    windows = [(1, 1, 1, 1, 0, 1, 1)] * (_POOLED_AXES - len(pooled)) + [
        (shape[place], out[place], taps, stride, low, dilation, 1)
        for place in pooled
        for taps, stride, (low, _), dilation in [stage.axes[place]]
    ]
    found = call(
        "jaxops_max_pool_backward",
        {name: x.astype(FLOAT32) for name, x in operands.items()},
        {"dx": (shape, FLOAT32)},
        windows=np.array(windows, np.int64).ravel(),
        batch=math.prod(shape[: pooled.start]),
        channels=math.prod(shape[len(shape) + pooled.stop :]),
    )
    return {"dx": found["dx"].astype(stage.dtypes["dx"])}


def _why_unsupported(stage: PoolBackward, operands: Avals) -> str | None:
    if len(_pooled(stage)) > _POOLED_AXES:
        return "the CPU kernel pools at most three axes, which must be neighbours"
    if any(0 in each.shape for each in operands.values()):
        return "one of its arrays is empty"
    return why_not_dtypes(stage, operands)


KERNELS = {PoolBackward: (Kernel(_backward, _why_unsupported),)}
