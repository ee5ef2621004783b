"""The forward and backward of `dropout`."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted
from jaxops.ops.dropout.stages import Drop, drop_labels, with_shard_origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dropout(Op):
    """Its operands are those of its stage."""

    name = "dropout"
    mask_shape: tuple[int, ...]

    def decides_dtype(self, operand: str) -> bool:
        return operand != "scale"

    def _drop(self, run: Run, operands: Arrays, dtype: Any) -> Array:
        stage = Drop(mask_shape=self.mask_shape, result_dtypes=(("out", dtype),))
        return run(stage, operands)["out"]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        # The backward regenerates the mask. Only the gradient of a learned rate needs x.
        saved = {name: operand for name, operand in operands.items() if name != "x" or "scale" in perturbed}
        return {"out": self._drop(run, operands, self.out_dtype)}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout, gradients = cotangents["out"], {}
        if "x" in wanted:
            gradients["x"] = self._drop(run, saved | {"x": dout}, wanted["x"].dtype)
        if "scale" in wanted:
            dtype = wanted["scale"].dtype
            kept = self._drop(run, saved | {"scale": jnp.ones_like(saved["scale"])}, dtype)
            gradients["scale"] = (kept * dout.astype(dtype)).sum(range(-len(self.mask_shape), 0))
        return gradients

    def labels(self, shapes: Shapes) -> AxisLabels:
        return drop_labels(self.mask_shape, shapes)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        return call(self, with_shard_origin(self.mask_shape, operands, mesh_axes))
