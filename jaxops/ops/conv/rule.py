"""The forward and backward of `conv_general_dilated`, which saves what `linear` does."""

import dataclasses

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import common_dtype
from jaxops.dispatch import AxisLabels, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.conv.stages import ConvBackward, ConvForward
from jaxops.ops.linear.rule import LayerOp


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(LayerOp):
    name = "conv_general_dilated"
    is_saved_as_product = takes_activations = True
    geometry: Geometry

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        kept = [self.layer.source_of_slope(self.out_dtype)] if perturbed and self.layer.activation else []
        dtypes = dict.fromkeys(kept, common_dtype(self.layer.compute_dtype, self.out_dtype)) | {
            "out": self.out_dtype
        }
        results = run(
            ConvForward(layer=self.layer, geometry=self.geometry, result_dtypes=tuple(dtypes.items())),
            operands,
        )
        saved = {name: operands[name] for name, user in (("x", "w"), ("w", "x")) if user in perturbed}
        saved |= {"preactivation" if name == "out" else name: results[name] for name in kept}
        return {"out": results["out"]}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = ConvBackward(
            layer=self.layer,
            geometry=self.geometry,
            result_dtypes=gradient_dtypes(wanted, ("x", "w", "bias")),
        )
        return by_operand(run(stage, {"dout": cotangents["out"], **saved}))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return self.geometry.labels(len(shapes["x"]))

    def batch_axis(self, name: str) -> int | None:
        return self.geometry.batch_axis(name)
