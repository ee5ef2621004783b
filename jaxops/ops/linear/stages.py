"""The stages of `linear`."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import working_dtype
from jaxops.ops import activations
from jaxops.ops.linear.layer import SAVED, Layer, forward_as_product, matrix_sizes
from jaxops.ops.linear.xla import ContractedAxes, contract, forward_product, plus, stored_product


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LinearStage(Stage):
    family = __package__
    listed_as = "linear"
    layer: Layer

    @property
    def compute_dtype(self) -> np.dtype:
        return self.layer.compute_dtype

    @property
    def form(self) -> str:
        return self.layer.activation or ""

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        rows, k, n = matrix_sizes(self.layer, operands)
        return math.prod(rows), k, n

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)

    def in_dtype(self, dtype: np.dtype) -> Stage:
        return (
            self
            if self.layer.asks_for_precision
            else dataclasses.replace(self, layer=self.layer.in_dtype(dtype))
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearForward(_LinearStage):
    """x, w, [bias] -> out, [preactivation or slope]"""

    name = "linear_forward"
    left_to_xla = ("cuda",)  # Our library would call cuBLASLt just as XLA does.

    def reference(self, operands: Arrays) -> Arrays:
        return self.epilogue(forward_product(self.layer, operands["x"], operands["w"]), operands.get("bias"))

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        if self.layer.activation or "bias" in operands or set(self.dtypes.values()) != {self.compute_dtype}:
            return self.reference(operands)
        return self.epilogue(forward_product(self.layer, operands["x"], operands["w"], stored_product), None)

    def epilogue(self, product: Array, bias: Array | None) -> Arrays:
        z, activation = plus(product, bias), self.layer.activation
        results = {"out": activations.activate(activation, z) if activation else z, "preactivation": z}
        if activation and "slope" in self.results:
            results["slope"] = activations.saved_slope(activations.slope(activation, z))
        return rounded(self, results)

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any]:
        return forward_as_product(self.layer, operands)

    def keeping(self, results: tuple[str, ...]) -> Stage:
        return self if set(SAVED) & set(results) else super().keeping(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearBackward(_LinearStage):
    """dout, [preactivation or slope], [x], [w], [w_sum], [bias_sum] -> any of dx, dw, dbias"""

    name = "linear_backward"

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        rounded_at_once = [name for name, dtype in self.result_dtypes if dtype == self.compute_dtype]
        return self.reference(operands, set(rounded_at_once) - ({"dw"} if "w_sum" in operands else set()))

    def reference(self, operands: Arrays, stored: Collection[str] = ()) -> Arrays:
        dout, activation = operands["dout"], self.layer.activation
        dz = dout.astype(working_dtype(dout.dtype, self.layer.compute_dtype))
        if activation:
            saved = {name: operands[name].astype(dz.dtype) for name in SAVED if name in operands}
            dz = dz * activations.slope_from(activation, saved)
        results = self.products(dz, operands, stored)
        if "dbias" in self.results:
            dbias = dz.sum(tuple(range(dz.ndim - 1)))
            results["dbias"] = plus(dbias, operands.get("bias_sum")).astype(self.dtypes["dbias"])
        return results

    def products(self, dz: Array, operands: Arrays, stored: Collection[str] = ()) -> Arrays:
        """Whichever of dx and dw the stage asks for. Those named in `stored` are rounded by their product."""
        layer, results = self.layer, {}

        def product(name: str, a: Array, b: Array, axes: ContractedAxes, transposed: bool) -> Array:
            multiply = stored_product if name in stored else contract
            return multiply(layer, axes[::-1], b, a) if transposed else multiply(layer, axes, a, b)

        rows = tuple(range(dz.ndim - 1))
        if "dx" in self.results:
            axes: ContractedAxes = (dz.ndim - 1,), (int(not layer.transpose_w),)
            results["dx"] = product("dx", dz, operands["w"], axes, layer.transpose_x).astype(
                self.dtypes["dx"]
            )
        if "dw" in self.results:
            axes = tuple(axis + layer.transpose_x for axis in rows), rows
            dw = product("dw", operands["x"], dz, axes, layer.transpose_w)
            results["dw"] = plus(dw, operands.get("w_sum")).astype(self.dtypes["dw"])
        return results

    def reads(self, operand: str) -> bool:
        if operand in SAVED:
            return self.layer.activation is not None
        user = {"x": "dw", "w": "dx", "w_sum": "dw", "bias_sum": "dbias"}.get(operand)
        return user is None or user in self.results


def why_no_epilogue(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    return None if stage.layer.activation or "dbias" in stage.results else "there is no epilogue to fuse"
