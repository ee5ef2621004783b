"""The stages of `dot_product_attention`."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.backends.stage import Arrays, Avals, Run, Stage
from jaxops.ops.attention.formulas import Formulas
from jaxops.ops.attention.layout import axis_labels, grouped, ungrouped, with_first_query
from jaxops.ops.attention.scores import PLANES, Scores
from jaxops.ops.attention.strips import Strips
from jaxops.ops.attention.tiles import Tiling
from jaxops.ops.attention.whole_rows import RowFormulas


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionStage(Stage):
    """Every array starts with the batch's axes, of which there may be any number. Then:

    - query [queries, heads, size]; key [keys, key heads, size]; value [keys, key heads, value size];
    - optional: bias, mask and dropout's keep, [heads, queries, keys], with size 1 along any axis, even the
      batch's, but for a bias's keys;
    - optional: query_lengths, key_lengths and first_query, the first one's position, []; query_segments
      [queries] and key_segments [keys]; dropout_key [2];
      and dropout_rows [heads], the row of dropout's mask for position 0;
    - out and its remainder [queries, heads, value size]; and [heads, queries]: the remainder's unit, the
      pivot, and lse, which is largest + log_sum. pivot.py says what the remainder and the pivot are.

    A row whose scores are all -inf has an lse of -inf. Its out is NaN, or with `keep`, 0, as its log_sum is.
    """

    family = __package__
    listed_as = "dot_product_attention"
    needs_shards = True
    scores: Scores
    gathered_bytes: int = 0  # Of keys and values, on each device.

    @property
    def compute_dtype(self) -> np.dtype:
        return self.scores.layer.compute_dtype

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        *batch, queries, heads, size = operands["query"].shape
        return math.prod(batch) * heads, queries, operands["key"].shape[-3], size

    def broadcasts(self, operand: str) -> bool:
        return operand in PLANES and not (operand == "bias" and "dbias" in self.results)

    def in_dtype(self, dtype: np.dtype) -> Stage:
        if self.scores.layer.asks_for_precision:
            return self
        return dataclasses.replace(self, scores=self.scores.in_dtype(dtype))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return axis_labels(shapes)

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        return super().on_shards(run, with_first_query(operands, shards.axes), shards)

    def remark(self, shards: int) -> str:
        if self.gathered_bytes:
            size = f"{self.gathered_bytes:,} bytes"
            return f"the sequence is sharded, so each device gathers all its keys and values, {size}"
        return "if the sequence is sharded, XLA gathers it and each device does all its work" * (shards > 1)

    @abc.abstractmethod
    def _on_grouped(self, formulas: Formulas, arrays: Arrays, tiling: Tiling | Strips | None) -> Arrays: ...

    def _run(self, operands: Arrays, platform: str | None = None, shards: int = 1) -> Arrays:
        """Without a platform, on whole arrays."""
        formulas, arrays = Formulas(self.scores), grouped(operands)
        tiling: Tiling | Strips | None = None
        if platform == "cpu":
            tiling = Tiling.of(formulas, arrays, shards)
        elif platform:
            narrow = RowFormulas(self.scores, is_narrow=True)
            tiling = Strips.of(narrow, arrays, shards, starts_at_zero="first_query" not in operands)
        found = self._on_grouped(formulas, arrays, tiling)
        return {name: ungrouped(name, found[name], dtype) for name, dtype in self.result_dtypes}

    def reference(self, operands: Arrays) -> Arrays:
        return self._run(operands)

    def xla(self, operands: Arrays) -> Arrays:
        return self._run(operands, "cpu")

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        return self._run(operands, "accelerator")

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        return self._run(operands, platform, shards)


class AttentionForward(AttentionStage):
    """query, key, value, ... -> any of out, remainder, unit, pivot, lse, largest, log_sum"""

    name = "attention_forward"

    def _on_grouped(self, formulas: Formulas, arrays: Arrays, tiling: Tiling | Strips | None) -> Arrays:
        out_dtype = self.dtypes.get("out", self.scores.dtype)
        if tiling:
            return tiling.forward(arrays, self.dtypes, out_dtype)
        return formulas.finished(arrays, formulas.sums(arrays), out_dtype)

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any]:
        last = operands["query"].ndim - 1
        batch = (*range(last - 2), last - 1)
        return (operands["query"], operands["key"]), (((last,), (last,)), (batch, batch))

    def keeping(self, results: tuple[str, ...]) -> Stage:
        """A remainder means nothing without the output and the unit."""
        together = () if {"remainder", "unit"}.isdisjoint(results) else ("out", "remainder", "unit")
        return super().keeping(tuple(name for name in self.results if name in (*results, *together)))


class AttentionBackward(AttentionStage):
    """The same, dout, and all that the forward gives but lse -> any of dquery, dkey, dvalue, dbias"""

    name = "attention_backward"

    def _on_grouped(self, formulas: Formulas, arrays: Arrays, tiling: Tiling | Strips | None) -> Arrays:
        return tiling.backward(arrays, self.results) if tiling else formulas.gradients(arrays, self.results)
