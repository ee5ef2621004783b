"""The gated activations as sweeps."""

import math
from typing import Any

from jaxops.backends.pallas.device import RunSweep, Swept
from jaxops.backends.pallas.sweep import COLS, ROWS, Sweep, matrix
from jaxops.backends.stage import Arrays
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.gated.stages import GatedBackward, GatedForward, GluBackward, GluForward


def _formula(activation: str, gate: Any, up: Any = None, dout: Any = None) -> Arrays:
    value, slope = ACTIVATIONS[activation](gate)
    if dout is None:
        return {"out": value * up}
    return {"dup": dout * value} | ({} if up is None else {"dgate": dout * up * slope})


def _gated(run: RunSweep, stage: GatedForward | GatedBackward, operands: Arrays) -> Arrays:
    full = operands["gate"].shape
    shape = (1, *matrix(full))
    sweep = Sweep(
        name=stage.name,
        shape=shape,
        operands={name: operand.reshape(shape) for name, operand in operands.items()},
        formula=lambda tiles: _formula(stage.activation, **tiles),
        results=stage.dtypes,
    )
    return {name: result.reshape(full) for name, result in run(sweep).items()}


def _glu(run: RunSweep, stage: GluForward | GluBackward, operands: Arrays) -> Arrays:
    full = operands["x"].shape
    half = list(full)
    half[stage.axis] //= 2
    if stage.axis == -1:
        pair_axis, shape = COLS, (1, *matrix(tuple(half)))
    else:
        pair_axis, shape = ROWS, (math.prod(half[: stage.axis]), *matrix(tuple(half[stage.axis :])))

    def formula(tiles: dict[str, Any]) -> dict[str, Any]:
        up, gate = tiles["x"]
        results = _formula(stage.activation, gate, up, tiles.get("dout"))
        return results if "out" in results else {"dx": (results["dup"], results["dgate"])}

    paired = (*shape[:pair_axis], 2, *shape[pair_axis:])
    sweep = Sweep(
        name=stage.name,
        shape=shape,
        operands={name: array.reshape(paired if name == "x" else shape) for name, array in operands.items()},
        formula=formula,
        results=stage.dtypes,
        paired=("x", "dx"),
        pair_axis=pair_axis,
    )
    return {name: result.reshape(full if name == "dx" else half) for name, result in run(sweep).items()}


_GATED, _GLU = Swept(_gated), Swept(_glu)
KERNELS = {GatedForward: (_GATED,), GatedBackward: (_GATED,), GluForward: (_GLU,), GluBackward: (_GLU,)}
