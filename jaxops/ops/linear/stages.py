"""The stages of `linear`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.backends.xla import rounded
from jaxops.dtypes import working_dtype
from jaxops.ops import activations
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.xla import contract, forward_product, plus


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LinearStage(Stage):
    family = __package__
    listed_as = "linear"
    layer: Layer

    @property
    def compute_dtype(self) -> np.dtype:
        return self.layer.compute_dtype

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)

    def in_dtype(self, dtype: np.dtype) -> Stage:
        return dataclasses.replace(self, layer=self.layer.in_dtype(dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearForward(_LinearStage):
    """x, w, [bias] -> out, [preactivation]"""

    name = "linear_forward"
    left_to_xla = ("cuda",)  # Our library would call cuBLASLt just as XLA does.

    def reference(self, operands: Arrays) -> Arrays:
        return self.epilogue(forward_product(self.layer, operands["x"], operands["w"]), operands.get("bias"))

    def epilogue(self, product: Array, bias: Array | None) -> Arrays:
        z, activation = plus(product, bias), self.layer.activation
        results = {"out": activations.activate(activation, z) if activation else z, "preactivation": z}
        return rounded(self, results)

    def as_product(self, operands: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        layer = self.layer
        summed = (0 if layer.transpose_x else operands[0].ndim - 1,), (int(layer.transpose_w),)
        return operands[:2], {
            "dimension_numbers": (summed, ((), ())),
            "precision": layer.precision,
            "out_sharding": None,
            "preferred_element_type": None,
        }

    def keeping(self, results: tuple[str, ...]) -> Stage:
        return self if "preactivation" in results else super().keeping(results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearBackward(_LinearStage):
    """dout, [preactivation], [x], [w], [w_sum], [bias_sum] -> any of dx, dw, dbias"""

    name = "linear_backward"

    def reference(self, operands: Arrays) -> Arrays:
        dout, activation = operands["dout"], self.layer.activation
        dz = dout.astype(working_dtype(dout.dtype, self.layer.compute_dtype))
        if activation:
            dz = dz * activations.slope(activation, operands["preactivation"].astype(dz.dtype))
        results = self.products(dz, operands)
        if "dbias" in self.results:
            dbias = dz.sum(tuple(range(dz.ndim - 1)))
            results["dbias"] = plus(dbias, operands.get("bias_sum")).astype(self.dtypes["dbias"])
        return results

    def products(self, dz: Array, operands: Arrays) -> Arrays:
        """Whichever of dx and dw the stage asks for."""
        layer, results = self.layer, {}

        def product(
            a: Array, a_axes: Sequence[int], b: Array, b_axes: Sequence[int], transposed: bool
        ) -> Array:
            if transposed:
                return contract(layer, (b_axes, a_axes), b, a)
            return contract(layer, (a_axes, b_axes), a, b)

        rows = tuple(range(dz.ndim - 1))
        if "dx" in self.results:
            dx = product(dz, (dz.ndim - 1,), operands["w"], (int(not layer.transpose_w),), layer.transpose_x)
            results["dx"] = dx.astype(self.dtypes["dx"])
        if "dw" in self.results:
            x_rows = tuple(axis + layer.transpose_x for axis in rows)
            dw = product(operands["x"], x_rows, dz, rows, layer.transpose_w)
            results["dw"] = plus(dw, operands.get("w_sum")).astype(self.dtypes["dw"])
        return results

    def reads(self, operand: str) -> bool:
        if operand == "preactivation":
            return self.layer.activation is not None
        user = {"x": "dw", "w": "dx", "w_sum": "dw", "bias_sum": "dbias"}.get(operand)
        return user is None or user in self.results


def why_no_epilogue(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    return None if stage.layer.activation or "dbias" in stage.results else "there is no epilogue to fuse"
