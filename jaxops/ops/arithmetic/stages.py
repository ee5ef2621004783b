"""The stages of arithmetic. Axes count from the end, so that `vmap` can add leading ones."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.backends.table import EVERY_BACKEND
from jaxops.backends.xla import rounded, widened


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArithmeticForward(Stage):
    """x, y -> out. All have the same rank."""

    left_to_xla = EVERY_BACKEND  # XLA fuses it with its neighbours.
    op: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op}_forward"

    def reference(self, operands: Arrays) -> Arrays:
        wide = widened(self, operands)
        return rounded(self, {"out": _FORWARD[self.op](wide["x"], wide["y"])})

    def broadcasts(self, operand: str) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArithmeticBackward(Stage):
    """dout, [x], [y] -> any of dx, dy. All have the same rank."""

    family = __package__
    op: str
    # The axes that each gradient is summed over. They stay, with size 1.
    dx_axes: tuple[int, ...]
    dy_axes: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.op}_backward"

    def reference(self, operands: Arrays) -> Arrays:
        lazy = terms(self.op, **widened(self, operands))
        return rounded(
            self, {name: lazy[name]().sum(self.summed_axes(name), keepdims=True) for name in self.results}
        )

    def labels(self, shapes: Shapes) -> AxisLabels:
        return dict.fromkeys(("dout", *shapes, *self.results), tuple(range(len(shapes["dout"]))))

    def summed_axes(self, result: str) -> tuple[int, ...]:
        return self.dx_axes if result == "dx" else self.dy_axes

    def reads(self, operand: str) -> bool:
        return operand == "dout" or any(operand in gradient_reads(self.op, result) for result in self.results)

    def shapes(self, operands: Avals) -> dict[str, tuple[int, ...]]:
        """Of the operands and the results."""
        axes = list(enumerate(operands["dout"].shape, -operands["dout"].ndim))
        return {name: operand.shape for name, operand in operands.items()} | {
            name: tuple(1 if axis in self.summed_axes(name) else size for axis, size in axes)
            for name in self.results
        }


def why_nothing_to_fuse(stage: ArithmeticBackward, operands: Avals) -> str | None:
    if len(stage.results) == 1 and not stage.summed_axes(*stage.results):
        return "XLA can fuse one gradient with no sum into its neighbours"
    return None


def gradient_reads(op: str, gradient: str) -> tuple[str, ...]:
    """The operands that a gradient of an arithmetic op depends on."""
    reads: dict[str, dict[str, tuple[str, ...]]] = {
        "multiply": {"dx": ("y",), "dy": ("x",)},
        "divide": {"dx": ("y",), "dy": ("x", "y")},
    }
    return reads[op][gradient] if op in reads else ()
