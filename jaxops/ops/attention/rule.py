"""The forward and backward of attention."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.attention.layout import FACTORS, axis_labels, with_first_query
from jaxops.ops.attention.pivot import NO_PIVOT, remainder_dtype
from jaxops.ops.attention.scores import PLANES, Scores
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Takes what its stages take. It gives "out", and perhaps "lse", which has no derivative."""

    name = "dot_product_attention"
    multiplies = True
    takes_activations = True
    scores: Scores
    gathered_bytes: int = 0

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        scores = self.scores
        kept: dict[str, np.dtype] = {}
        if perturbed:
            kept = dict.fromkeys(("largest", "log_sum", "unit"), scores.dtype)
            kept |= {"remainder": remainder_dtype(scores.layer.compute_dtype), "pivot": NO_PIVOT.dtype}
            operands = operands | {
                name: operands[name].astype(scores.layer.compute_dtype) for name in FACTORS
            }
        dtypes = dict.fromkeys(self.results, scores.dtype) | {"out": self.out_dtype} | kept
        stage = AttentionForward(
            scores=scores, gathered_bytes=self.gathered_bytes, result_dtypes=tuple(dtypes.items())
        )
        found = run(stage, operands)
        return {name: found[name] for name in self.results}, operands | {
            name: found[name] for name in ("out", *kept)
        }

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        if "out" not in cotangents:
            return {}
        stage = AttentionBackward(
            scores=self.scores, result_dtypes=gradient_dtypes(wanted, (*FACTORS, "bias"))
        )
        return by_operand(run(stage, saved | {"dout": cotangents["out"]}))

    def in_dtype(self, dtype: Any) -> Op:
        return Op.in_dtype(dataclasses.replace(self, scores=self.scores.in_dtype(dtype)), dtype)

    @property
    def asks_for_precision(self) -> bool:
        return self.scores.layer.asks_for_precision

    @property
    def compute_dtype(self) -> Any:
        return self.scores.layer.compute_dtype

    def rounds(self, operand: str) -> bool:
        return operand in FACTORS

    def broadcasts(self, operand: str) -> bool:
        return operand in PLANES

    def labels(self, shapes: Shapes) -> AxisLabels:
        return axis_labels(shapes)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        return call(self, with_first_query(operands, mesh_axes))
