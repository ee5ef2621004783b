"""The forward and backward of `ragged_dot`, and of a batch of layers."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import working_dtype
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.linear.rule import LayerOp
from jaxops.ops.ragged.groups import for_shard
from jaxops.ops.ragged.stages import (
    BATCH_AXES,
    BatchedBackward,
    BatchedForward,
    GroupedStage,
    RaggedBackward,
    RaggedForward,
    group_labels,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedDot(LayerOp):
    name = "ragged_dot"
    takes_activations = True
    stages: ClassVar[tuple[type[GroupedStage], ...]] = RaggedForward, RaggedBackward
    starts_at_0: bool = True

    def _stage(self, place: int, dtypes: Any) -> GroupedStage:
        return self.stages[place](layer=self.layer, starts_at_0=self.starts_at_0, result_dtypes=dtypes)

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        unread = {name for name, user in (("x", "w"), ("w", "x")) if user not in perturbed}
        saved = {name: operand for name, operand in operands.items() if name not in unread}
        return run(self._stage(0, (("out", self.out_dtype),)), operands), saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dtypes = gradient_dtypes(wanted, ("x", "w"))
        return by_operand(run(self._stage(1, dtypes), {"dout": cotangents["out"], **saved})) if dtypes else {}

    def batch_axis(self, name: str) -> int | None:
        return BATCH_AXES.get(name)

    def labels(self, shapes: Shapes) -> AxisLabels:
        return group_labels(self.layer, shapes)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        operands = for_shard(operands, operands["x"].shape[0], mesh_axes)
        summed = ("k", "group") if "starts" in operands else ("k",)
        if not (axes := tuple(axis for label in summed for axis in mesh_axes.get(label, ()))):
            return call(self, operands)
        layer = dataclasses.replace(self.layer, may_round=False)
        part = dataclasses.replace(
            self, layer=layer, out_dtype=working_dtype(self.out_dtype), starts_at_0=False
        )
        return {"out": lax.psum(call(part, operands)["out"], axes).astype(self.out_dtype)}


class BatchedDot(RaggedDot):
    """A batch of dense layers, along the first axis of x. To users it is `linear`."""

    name = "linear"
    stages = BatchedForward, BatchedBackward
