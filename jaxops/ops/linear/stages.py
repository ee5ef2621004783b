"""The stages of `linear`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.backends.stage import Arrays, Avals, Run, Stage
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import stored_as, working_dtype
from jaxops.dispatch.sharding import as_parts
from jaxops.ops import activations
from jaxops.ops.linear.layer import SAVED, Layer, forward_as_product, layer_labels, matrix_sizes, row_axes
from jaxops.ops.linear.xla import ContractedAxes, contract, forward_product, plus, stored_product


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerStage(Stage):
    """It multiplies by w, or gives a gradient of that, as its layer says."""

    layer: Layer

    @property
    def compute_dtype(self) -> np.dtype:
        return self.layer.compute_dtype

    def for_sending(self, operands: Arrays) -> Arrays:
        return {name: x.astype(self.compute_dtype) if name == "w" else x for name, x in operands.items()}

    def in_dtype(self, dtype: np.dtype) -> Stage:
        return (
            self
            if self.layer.asks_for_precision
            else dataclasses.replace(self, layer=self.layer.in_dtype(dtype))
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearStage(LayerStage):
    family = __package__
    listed_as = "linear"

    @property
    def form(self) -> str:
        return self.layer.activation or ""

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        rows, k, n = matrix_sizes(self.layer, operands)
        return math.prod(rows), k, n

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)

    def labels(self, shapes: Shapes) -> AxisLabels:
        return layer_labels(self.layer, len(shapes["x" if "x" in shapes else "dout"]))

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        rounds = self.layer.may_round and platform != "cpu"
        return self.xla_on_accelerator(operands) if rounds else self.xla(operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearForward(LinearStage):
    """x, w, [bias] -> out, [preactivation or slope]"""

    name = "linear_forward"
    left_to_xla = ("cuda",)  # Our library would call cuBLASLt just as XLA does.

    def reference(self, operands: Arrays) -> Arrays:
        return self.epilogue(forward_product(self.layer, operands["x"], operands["w"]), operands.get("bias"))

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        has_epilogue = self.layer.activation or "bias" in operands
        if not self.layer.may_round and (has_epilogue or set(self.dtypes.values()) != {self.compute_dtype}):
            return self.reference(operands)
        product = forward_product(self.layer, operands["x"], operands["w"], stored_product)
        return self.epilogue(product.astype(working_dtype(product.dtype)), operands.get("bias"))

    def unrounded(self) -> "LinearForward":
        """The product alone, for a device that has only a part of each sum."""
        layer = dataclasses.replace(self.layer, activation=None, may_round=False)
        return dataclasses.replace(
            self, layer=layer, result_dtypes=(("out", working_dtype(layer.compute_dtype)),)
        )

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        if "k" not in shards.axes:
            return run(self, operands)
        part = run(self.unrounded(), {name: operands[name] for name in ("x", "w")})["out"]
        return self.epilogue(lax.psum(part, shards.axes["k"]), operands.get("bias"))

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
class LinearBackward(LinearStage):
    """dout, [preactivation or slope], [x], [w], [w_sum], [bias_sum] -> any of dx, dw, dbias"""

    name = "linear_backward"

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        return self.reference(operands, is_accelerated=True)

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        # The bias's gradient doesn't depend on K, and an accumulator must count once.
        rows = tuple(axis for axis in shards.summed.get("dbias", ()) if axis not in shards.axes.get("k", ()))
        shards = dataclasses.replace(shards, summed={**shards.summed, "dbias": rows})
        accumulators = {
            name: as_parts(operands[name], shards.summed[result])
            for name, result in (("w_sum", "dw"), ("bias_sum", "dbias"))
            if name in operands and result in self.results
        }
        return super().on_shards(run, operands | accumulators, shards)

    def reference(self, operands: Arrays, is_accelerated: bool = False) -> Arrays:
        dout, activation = operands["dout"], self.layer.activation
        dz = dout.astype(working_dtype(dout.dtype, self.layer.compute_dtype))
        if activation:
            saved = {name: operands[name].astype(dz.dtype) for name in SAVED if name in operands}
            dz = dz * activations.slope_from(activation, saved)
            if is_accelerated and self.layer.may_round:
                # The products need this copy. For a sum of the unrounded one, XLA would store that too.
                dz = stored_as(dz, self.compute_dtype).astype(dz.dtype)
        results = self.products(dz, operands, is_accelerated)
        if "dbias" in self.results:
            dbias = dz.sum(tuple(range(dz.ndim - 1)))
            results["dbias"] = plus(dbias, operands.get("bias_sum")).astype(self.dtypes["dbias"])
        return results

    def products(self, dz: Array, operands: Arrays, is_accelerated: bool = False) -> Arrays:
        """Whichever of dx and dw the stage asks for."""
        layer, results = self.layer, {}
        if "dx" in self.results:
            axes: ContractedAxes = (dz.ndim - 1,), (int(not layer.transpose_w),)
            dx = self._product("dx", dz, operands["w"], axes, layer.transpose_x, is_accelerated)
            results["dx"] = dx.astype(self.dtypes["dx"])
        if "dw" in self.results:
            dw = self._dw(dz, operands, is_accelerated)
            results["dw"] = plus(dw, operands.get("w_sum")).astype(self.dtypes["dw"])
        return results

    def _dw(self, dz: Array, operands: Arrays, is_accelerated: bool) -> Array:
        layer, x = self.layer, operands["x"]
        if is_accelerated:  # For layers that share x, XLA would copy their dz into one matrix.
            x, dz = lax.optimization_barrier((x.astype(layer.compute_dtype), dz.astype(layer.compute_dtype)))
        axes = row_axes(layer, x.ndim), tuple(range(dz.ndim - 1))
        return self._product("dw", x, dz, axes, layer.transpose_w, is_accelerated and "w_sum" not in operands)

    def _product(
        self, name: str, a: Array, b: Array, axes: ContractedAxes, transposed: bool, may_store: bool
    ) -> Array:
        layer, formats = self.layer, self.layer.formats(name)
        multiply = stored_product if may_store and self.dtypes[name] == layer.compute_dtype else contract
        if transposed:
            return multiply(layer, axes[::-1], b, a, formats and formats[::-1])
        return multiply(layer, axes, a, b, formats)

    def reads(self, operand: str) -> bool:
        if operand in SAVED:
            return self.layer.activation is not None
        user = {"x": "dw", "w": "dx", "w_sum": "dw", "bias_sum": "dbias"}.get(operand)
        return user is None or user in self.results


def why_no_epilogue(stage: LinearForward | LinearBackward, operands: Avals) -> str | None:
    return None if stage.layer.activation or "dbias" in stage.results else "there is no epilogue to fuse"
