"""The forward and backward of the norms, which save their input and one or two numbers for each row."""

import dataclasses
from typing import Any, ClassVar

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import working_dtype
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.norm.stages import PARAMETERS, NormBackward, NormForward, norm_labels

_INPUTS = ("x", "residual")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """x, [residual], [scale], [bias], [epsilon] -> out, and with a residual also sum"""

    centres: ClassVar[bool]
    reads_exactly = True
    epsilon: float
    scale_offset: float = 0.0
    sum_dtype: Any = None
    # Whether `out` is widened again once it is rounded, so that its cotangent isn't rounded too.
    widens_out: bool = False

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        working = working_dtype(self.out_dtype, *(operand.dtype for operand in operands.values()))
        dtypes = {"out": self.out_dtype} | ({"sum": self.sum_dtype} if "residual" in operands else {})
        statistics = () if not perturbed else ("mean", "rstd") if self.centres else ("rstd",)
        stage = NormForward(
            centres=self.centres,
            epsilon=self.epsilon,
            scale_offset=self.scale_offset,
            result_dtypes=(*dtypes.items(), *((name, working) for name in statistics)),
        )
        results = run(stage, operands)
        saved = {name: results.pop(name) for name in statistics}
        if "sum" in results and self.sum_dtype == working:  # A rounded sum is not what was normalised.
            saved["x"] = results["sum"]
        else:
            saved |= {name: operands[name] for name in _INPUTS if name in operands}
        if "scale" in operands and not perturbed.isdisjoint((*_INPUTS, "epsilon")):
            saved["scale"] = operands["scale"]
        if self.widens_out:
            results["out"] = results["out"].astype(working)
        return results, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        inputs = tuple(name for name in _INPUTS if name in wanted)
        if "out" not in cotangents:
            return {name: cotangents["sum"].astype(wanted[name].dtype) for name in inputs}
        are_alike = len(inputs) == 2 and wanted["x"].dtype == wanted["residual"].dtype
        stage = NormBackward(
            centres=self.centres,
            scale_offset=self.scale_offset,
            result_dtypes=gradient_dtypes(wanted, (*(("x",) if are_alike else inputs), "scale", "bias")),
        )
        operands = {f"d{name}": each for name, each in cotangents.items()} | saved
        gradients = by_operand(run(stage, operands)) if stage.results else {}
        if "epsilon" in wanted:
            stage = dataclasses.replace(stage, result_dtypes=gradient_dtypes(wanted, ("epsilon",)))
            gradients |= by_operand(stage.reference(operands))
        return gradients | ({"residual": gradients["x"]} if are_alike else {})

    def labels(self, shapes: Shapes) -> AxisLabels:
        return norm_labels(shapes)

    def batch_axis(self, name: str) -> int | None:
        return None if name in (*PARAMETERS, "epsilon") else 0

    def decides_dtype(self, operand: str) -> bool:
        return operand == "x"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RmsNorm(Norm):
    name = "rms_norm"
    centres = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(Norm):
    name = "layer_norm"
    centres = True
