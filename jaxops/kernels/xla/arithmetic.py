"""Mixed-dtype arithmetic in plain JAX."""

import operator
from collections.abc import Callable

from jax import Array

from jaxops.kernels.elementwise_stages import ArithmeticBackward, ArithmeticForward
from jaxops.kernels.stage import Arrays
from jaxops.kernels.xla.widen import rounded, widened

_FORWARD = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_BACKWARD: dict[str, dict[str, Callable[[Arrays], Array]]] = {
    "add": {"dx": lambda v: v["dout"], "dy": lambda v: v["dout"]},
    "subtract": {"dx": lambda v: v["dout"], "dy": lambda v: -v["dout"]},
    "multiply": {"dx": lambda v: v["dout"] * v["y"], "dy": lambda v: v["dout"] * v["x"]},
    # Two quotients, since y * y leaves float32's range long before the gradient does.
    "divide": {"dx": lambda v: v["dout"] / v["y"], "dy": lambda v: -(v["dout"] / v["y"]) * (v["x"] / v["y"])},
}


def forward(stage: ArithmeticForward, operands: Arrays) -> Arrays:
    wide = widened(stage, operands)
    return rounded(stage, {"out": _FORWARD[stage.op](wide["x"], wide["y"])})


def backward(stage: ArithmeticBackward, operands: Arrays) -> Arrays:
    wide = widened(stage, operands)
    terms = {name: _BACKWARD[stage.op][name](wide) for name in stage.results}
    return rounded(
        stage, {name: term.sum(stage.summed_axes(name), keepdims=True) for name, term in terms.items()}
    )
