"""The forward and backward of `linear`, and what it saves."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from jax import Array, lax

from jaxops.backends.stage import Arrays, Avals
from jaxops.base.dtypes import common_dtype, working_dtype
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops import activations
from jaxops.ops.linear.layer import Layer, layer_labels, matrix_sizes
from jaxops.ops.linear.quantized import backward_stage, forward_stage, saved_input
from jaxops.ops.linear.stages import LinearForward
from jaxops.recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOp(Op):
    """It multiplies x by w, as its layer says."""

    multiplies = takes_packed = True
    layer: Layer

    def in_dtype(self, dtype: Any) -> Op:
        return Op.in_dtype(dataclasses.replace(self, layer=self.layer.in_dtype(dtype)), dtype)

    @property
    def asks_for_precision(self) -> bool:
        return self.layer.asks_for_precision

    @property
    def compute_dtype(self) -> Any:
        return self.layer.compute_dtype

    def rounds(self, operand: str) -> bool:
        return operand in ("x", "w")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(LayerOp):
    name = "linear"
    is_saved_as_product = True

    @property
    def contracted_axes(self) -> dict[str, int]:
        layer = self.layer
        if layer.activation:
            return {}
        return {"x": 0 if layer.transpose_x else -1, "w": int(layer.transpose_w)}

    def _stage(self, results: tuple[str, ...]) -> LinearForward:
        saved_dtype = common_dtype(self.layer.compute_dtype, self.out_dtype)
        dtypes = tuple((name, self.out_dtype if name == "out" else saved_dtype) for name in results)
        return forward_stage(self.layer, dtypes)

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        source = self.layer.source_of_slope(self.out_dtype, "preactivation" in self.results)
        kept = [source] if perturbed and self.layer.activation else []
        results = run(self._stage(tuple(dict.fromkeys([*self.results, *kept]))), operands)
        saved = saved_input(run, self.layer, operands["x"]) if "w" in perturbed else {}
        saved |= {"w": operands["w"]} if "x" in perturbed else {}
        saved |= {"preactivation" if name == "out" else name: results[name] for name in kept}
        return {name: results[name] for name in self.results}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        layer = self.layer
        if "preactivation" in cotangents:
            layer, dout = dataclasses.replace(layer, activation=None), self._total_dz(saved, cotangents)
        else:
            dout = cotangents["out"]
        stage = backward_stage(layer, gradient_dtypes(wanted, ("x", "w", "bias")))
        return by_operand(run(stage, {"dout": dout, **saved}))

    def _total_dz(self, saved: Arrays, cotangents: Arrays) -> Array:
        """The gradient of a returned pre-activation, plus what reaches it through the activation."""
        working = working_dtype(self.layer.compute_dtype, self.out_dtype)
        terms = {name: cotangent.astype(working) for name, cotangent in cotangents.items()}
        if "out" in terms and self.layer.activation:
            terms["out"] *= activations.slope(self.layer.activation, saved["preactivation"].astype(working))
        return functools.reduce(lax.add, terms.values())

    def dense_sizes(self, operands: Avals) -> tuple[Any, ...]:
        rows, k, n = matrix_sizes(self.layer, operands)
        return math.prod(rows), k, n

    def with_recipe(self, recipe: Recipe) -> Op:
        return dataclasses.replace(self, layer=self.layer.with_recipe(recipe))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return layer_labels(self.layer, len(shapes["x"]))

    def batch_axis(self, name: str) -> int | None:
        return self.layer.batch_axis(name)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        if "k" not in mesh_axes:
            return call(self, operands)
        # Each device has a part of every sum. Bias, activation and rounding wait for the whole.
        stage = self._stage(self.results).unrounded()
        product = Linear(layer=stage.layer, out_dtype=stage.dtypes["out"], out_dtype_is_explicit=True)
        part = call(product, {"x": operands["x"], "w": operands["w"]})["out"]
        return self._stage(self.results).epilogue(lax.psum(part, mesh_axes["k"]), operands.get("bias"))
