"""The forward and backward of batch and group norms, which save their input and its statistics."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT16, working_dtype
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.group_norm.stages import STATISTICS, Grouped, GroupNormBackward, GroupNormForward
from jaxops.ops.norm.stages import PARAMETERS


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNorm(Op):
    """x, [residual], [scale], [bias] -> any of out, mean, variance"""

    name = "group_norm"
    reads_exactly = True
    norm: Grouped
    # That of a copy of `out` which the next layer saves anyway, so that a ReLU needn't save `out` itself.
    copy_dtype: Any = None

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        working = working_dtype(self.out_dtype, *(operand.dtype for operand in operands.values()))
        dtypes = ("out", self.out_dtype), *((name, working) for name in STATISTICS)
        found = run(GroupNormForward(kind=self.name, norm=self.norm, result_dtypes=dtypes), operands)
        saved = operands | {name: found[name] for name in STATISTICS}
        # float16 would round a small positive result to 0.
        if "residual" in operands and self.norm.activation == "relu" and self.out_dtype != FLOAT16:
            saved["out"] = found["out"].astype(self.copy_dtype or self.out_dtype)
        if "out" in saved or not self.norm.activation:
            saved = {name: each for name, each in saved.items() if name not in ("residual", "bias")}
        found["mean"] = found["mean"] + found["remainder"]
        return {name: found[name] for name in self.results}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        douts = {"dout": jnp.zeros_like(saved["x"])} | {f"d{name}": each for name, each in cotangents.items()}
        names = ("x", "scale", "bias", *["residual"] * bool(self.norm.activation))
        stage = GroupNormBackward(
            kind=self.name, norm=self.norm, result_dtypes=gradient_dtypes(wanted, names)
        )
        gradients = by_operand(run(stage, douts | saved)) if stage.results else {}
        return ({"residual": douts["dout"]} if "residual" in wanted else {}) | gradients

    @property
    def summed_mesh_axes(self) -> tuple[Any, ...]:
        return self.norm.across

    def labels(self, shapes: Shapes) -> AxisLabels:
        return self.norm.labels(shapes)

    def batch_axis(self, name: str) -> int | None:
        return None if name in PARAMETERS else 0

    def decides_dtype(self, operand: str) -> bool:
        return operand not in PARAMETERS

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        return call(dataclasses.replace(self, norm=self.norm.on_mesh(mesh_axes)), operands)


class BatchNorm(GroupNorm):
    name = "batch_norm"
