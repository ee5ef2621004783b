"""Mixed-dtype arithmetic in plain JAX."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.kernels.elementwise_stages import ArithmeticBackward, ArithmeticForward
from jaxops.kernels.stage import Arrays
from jaxops.kernels.xla.widen import rounded, widened


@jax.custom_jvp
def _divide(x: Array, y: Array) -> Array:
    return x / y


# JAX's own rule takes y ** -2.
_divide.defjvps(lambda dx, out, x, y: dx / y, lambda dy, out, x, y: -(dy / y) * out)

_FORWARD: dict[str, Callable[[Array, Array], Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
}


def terms(op: str, dout: Array, x: Any = None, y: Any = None) -> Mapping[str, Callable[[], Array]]:
    """Each gradient before its sum, lazily: an operand is absent unless a wanted one needs it."""
    if op in ("add", "subtract"):
        return {"dx": lambda: dout, "dy": lambda: dout if op == "add" else -dout}
    if op == "multiply":
        return {"dx": lambda: dout * y, "dy": lambda: dout * x}
    # XLA would take a broadcast divisor's reciprocal, and gather it across devices, once for each quotient.
    reciprocal = None if y.shape == dout.shape else jnp.broadcast_to(1 / y, dout.shape)

    def over_y(a: Array) -> Array:
        return a / y if reciprocal is None else a * reciprocal

    # Two quotients, since y * y leaves float32's range long before the gradient does.
    return {"dx": lambda: over_y(dout), "dy": lambda: -over_y(dout) * over_y(x)}


def forward(stage: ArithmeticForward, operands: Arrays) -> Arrays:
    wide = widened(stage, operands)
    return rounded(stage, {"out": _FORWARD[stage.op](wide["x"], wide["y"])})


def backward(stage: ArithmeticBackward, operands: Arrays) -> Arrays:
    lazy = terms(stage.op, **widened(stage, operands))
    return rounded(
        stage, {name: lazy[name]().sum(stage.summed_axes(name), keepdims=True) for name in stage.results}
    )
