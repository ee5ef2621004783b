"""The stages of `conv_general_dilated`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import working_dtype
from jaxops.ops import activations
from jaxops.ops.conv import xla
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.linear.layer import SAVED
from jaxops.ops.linear.stages import LayerStage


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvStage(LayerStage):
    family = __package__
    listed_as = "conv_general_dilated"
    left_to_xla = ("cuda", "pallas_gpu", "pallas_tpu", "cudnn", "splash")
    geometry: Geometry

    def batch_axis(self, name: str) -> int | None:
        return self.geometry.batch_axis(name)

    def labels(self, shapes: Shapes) -> AxisLabels:
        return self.geometry.labels(len(shapes["x" if "x" in shapes else "dout"]))

    def _with(self, convolve: Callable[[str], xla.Convolve], operands: Arrays) -> Arrays:
        """`convolve` takes the name of a result."""
        raise NotImplementedError

    def _storing(self, half: Sequence[str], operands: Arrays) -> Arrays:
        """Those that are named in `half` leave their convolutions in the compute dtype."""
        compute = self.compute_dtype
        return self._with(
            lambda name: xla.storing(self.layer, compute if name in half else working_dtype(compute)),
            operands,
        )

    def _rounded_anyway(self, operands: Arrays) -> list[str]:
        return [name for name, dtype in self.result_dtypes if dtype == self.compute_dtype]

    def reference(self, operands: Arrays) -> Arrays:
        return self._with(lambda name: xla.differentiably(self.layer), operands)

    def xla(self, operands: Arrays) -> Arrays:
        return self._storing((), operands)

    def xla_on_tpu(self, operands: Arrays) -> Arrays:
        return self._storing(self._rounded_anyway(operands), operands)

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        # cuDNN can store float32 only by widening its operands first, which costs more than the convolution.
        return self._storing([*self._rounded_anyway(operands), *["dw"] * self.layer.may_round], operands)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        if platform == "cpu" or not self.layer.may_round:
            return self.xla(operands)
        return self.xla_on_tpu(operands) if platform == "tpu" else self.xla_on_accelerator(operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvForward(ConvStage):
    """x, w, [bias] -> out, [preactivation or slope]"""

    name = "conv_forward"

    def _rounded_anyway(self, operands: Arrays) -> list[str]:
        if self.layer.may_round:
            return ["out"]
        return [] if self.layer.activation or "bias" in operands else super()._rounded_anyway(operands)

    def _with(self, convolve: Callable[[str], xla.Convolve], operands: Arrays) -> Arrays:
        z, activation = (
            xla.forward(self.geometry, convolve("out"), operands["x"], operands["w"]),
            self.layer.activation,
        )
        z = z.astype(working_dtype(z.dtype))
        if "bias" in operands:
            others = [axis for axis in range(-z.ndim, 0) if axis != self.geometry.spec("out")[1]]
            z += jnp.expand_dims(operands["bias"], others).astype(z.dtype)
        results = {"out": activations.activate(activation, z) if activation else z, "preactivation": z}
        if activation and "slope" in self.results:
            results["slope"] = activations.saved_slope(activations.slope(activation, z))
        return rounded(self, results)

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any]:
        # Policies that save only products without batch axes don't save convolutions.
        return (operands["x"], operands["x"]), (((1,), (1,)), ((0,), (0,)))

    def keeping(self, results: tuple[str, ...]) -> Stage:
        return self if set(SAVED) & set(results) else super().keeping(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvBackward(ConvStage):
    """dout, [preactivation or slope], [x], [w] -> any of dx, dw, dbias"""

    name = "conv_backward"

    def _with(self, convolve: Callable[[str], xla.Convolve], operands: Arrays) -> Arrays:
        dz = operands["dout"].astype(working_dtype(operands["dout"].dtype, self.compute_dtype))
        if activation := self.layer.activation:
            dz *= activations.slope_from(
                activation, {name: operands[name].astype(dz.dtype) for name in SAVED if name in operands}
            )
        results = {
            "dbias": dz.sum([axis for axis in range(-dz.ndim, 0) if axis != self.geometry.spec("out")[1]])
        }
        for name in (name for name in ("dx", "dw") if name in self.results):
            results[name] = xla.gradient(self.geometry, convolve(name), name, operands | {"dout": dz})
        return rounded(self, results)

    def reads(self, operand: str) -> bool:
        if operand in SAVED:
            return self.layer.activation is not None
        return {"x": "dw", "w": "dx"}.get(operand, self.results[0]) in self.results
