"""The forward and backward of `gated` and `glu`, which save only their inputs."""

import dataclasses

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.gated.stages import (
    GatedBackward,
    GatedForward,
    GluBackward,
    GluForward,
    gated_labels,
    glu_labels,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gated(Op):
    name = "gated"
    activation: str

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = GatedForward(activation=self.activation, result_dtypes=(("out", self.out_dtype),))
        return run(stage, operands), operands if "gate" in perturbed else {"gate": operands["gate"]}

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = GatedBackward(
            activation=self.activation, result_dtypes=gradient_dtypes(wanted, ("gate", "up"))
        )
        return by_operand(run(stage, {"dout": cotangents["out"], **saved}))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return gated_labels(shapes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Glu(Op):
    name = "glu"
    activation: str
    axis: int

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = GluForward(
            activation=self.activation, axis=self.axis, result_dtypes=(("out", self.out_dtype),)
        )
        return run(stage, operands), operands

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = GluBackward(
            activation=self.activation, axis=self.axis, result_dtypes=gradient_dtypes(wanted, ("x",))
        )
        return by_operand(run(stage, {"dout": cotangents["out"], **saved}))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return glu_labels(shapes, self.axis)
