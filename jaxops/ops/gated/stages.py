"""The stages of the gated activations. Axes count from the end, so that `vmap` can add leading ones."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxops.backends.shards import AxisLabels, Shapes, with_gradients
from jaxops.backends.stage import Arrays, Stage
from jaxops.backends.xla import rounded, widened
from jaxops.dispatch import labels_except
from jaxops.ops.activations import activate, slope


def gated_labels(shapes: Shapes) -> AxisLabels:
    return with_gradients(dict.fromkeys(("gate", "up", "out"), tuple(range(len(shapes["gate"])))))


def glu_labels(shapes: Shapes, axis: int) -> AxisLabels:
    return with_gradients(dict.fromkeys(("x", "out"), labels_except(axis, len(shapes["x"]))))


def _gradients(activation: str, dout: Array, gate: Array, up: Array | None = None) -> Arrays:
    gradients = {"dup": dout * activate(activation, gate)}
    if up is not None:
        gradients["dgate"] = dout * up * slope(activation, gate)
    return gradients


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GatedStage(Stage):
    family = __package__
    activation: str

    @property
    def form(self) -> str:
        return self.activation

    def labels(self, shapes: Shapes) -> AxisLabels:
        return gated_labels(shapes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedForward(_GatedStage):
    """gate, up -> out"""

    name = "gated_forward"

    def reference(self, operands: Arrays) -> Arrays:
        wide = widened(self, operands)
        return rounded(self, {"out": activate(self.activation, wide["gate"]) * wide["up"]})


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedBackward(_GatedStage):
    """dout, gate, [up] -> any of dgate, dup"""

    name = "gated_backward"

    def reference(self, operands: Arrays) -> Arrays:
        return rounded(self, _gradients(self.activation, **widened(self, operands)))

    def reads(self, operand: str) -> bool:
        return operand != "up" or "dgate" in self.results


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GluStage(_GatedStage):
    axis: int

    def labels(self, shapes: Shapes) -> AxisLabels:
        return glu_labels(shapes, self.axis)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GluForward(_GluStage):
    """x -> out"""

    name = "glu_forward"

    def reference(self, operands: Arrays) -> Arrays:
        up, gate = jnp.split(widened(self, operands)["x"], 2, self.axis)
        return rounded(self, {"out": activate(self.activation, gate) * up})


@dataclasses.dataclass(frozen=True, kw_only=True)
class GluBackward(_GluStage):
    """dout, x -> dx"""

    name = "glu_backward"

    def reference(self, operands: Arrays) -> Arrays:
        wide = widened(self, operands)
        up, gate = jnp.split(wide["x"], 2, self.axis)
        gradients = _gradients(self.activation, wide["dout"], gate, up)
        halves = [gradients[name].astype(self.dtypes["dx"]) for name in ("dup", "dgate")]
        return {"dx": jnp.concatenate(halves, self.axis)}
