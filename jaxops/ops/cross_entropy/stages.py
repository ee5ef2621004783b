"""The stages of `linear_cross_entropy`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxops.backends.shards import AxisLabels, Shapes, Shards
from jaxops.backends.stage import Arrays, Avals, Run, Stage
from jaxops.ops.cross_entropy import xla
from jaxops.ops.cross_entropy.formulas import GRADIENTS, PARAMETERS, Head, on_whole_arrays
from jaxops.ops.cross_entropy.sharding import axis_labels, on_part_of_vocabulary
from jaxops.ops.linear.layer import forward_as_product

# Tokens in a block. A matrix unit needs about 1,024 to hide the time that adding into dw takes.
_CPU_ROWS, _LEAST_ACCELERATOR_ROWS, _MOST_ACCELERATOR_ROWS = 256, 1024, 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropyStage(Stage):
    """x, w, [bias], labels, [is_wanted], [coefficients] -> any of loss, statistics, dx, dw, dbias

    formulas.py names the coefficients and statistics. The gradients are those of the losses' sum.
    A token that isn't wanted gets zeros, and adds nothing to them.
    """

    family = __package__
    listed_as = "linear_cross_entropy"
    needs_shards = True
    head: Head

    @property
    def compute_dtype(self) -> np.dtype:
        return self.head.layer.compute_dtype

    def sizes(self, operands: Avals) -> tuple[int, ...]:
        *rows, depth = operands["x"].shape
        return math.prod(rows), depth, operands["w"].shape[not self.head.layer.transpose_w]

    def batch_axis(self, name: str) -> int | None:
        return None if name in PARAMETERS else 0

    def in_dtype(self, dtype: np.dtype) -> Stage:
        if self.head.layer.asks_for_precision:
            return self
        return dataclasses.replace(
            self, head=dataclasses.replace(self.head, layer=self.head.layer.in_dtype(dtype))
        )

    def reference(self, operands: Arrays) -> Arrays:
        return on_whole_arrays(self.head, operands, self.results)

    def xla(self, operands: Arrays) -> Arrays:
        return xla.in_blocks(self.head, operands, self.results, _CPU_ROWS)

    def xla_on_accelerator(self, operands: Arrays) -> Arrays:
        return self._aligned(xla.in_fixed_blocks, operands)

    def _aligned(self, kernel: Callable[..., Arrays], operands: Arrays) -> Arrays:
        rows = _accelerator_rows(operands)
        return xla.aligned(lambda head, arrays: kernel(head, arrays, self.results, rows), self.head, operands)

    def xla_in_shards(self, operands: Arrays, shards: int, platform: str) -> Arrays:
        rows = _CPU_ROWS if platform == "cpu" else _accelerator_rows(operands)
        return xla.in_interleaved_blocks(self.head, operands, self.results, rows, shards)

    def labels(self, shapes: Shapes) -> AxisLabels:
        return axis_labels(self.head, shapes, self.results)

    def for_sending(self, operands: Arrays) -> Arrays:
        return operands | {"w": operands["w"].astype(self.compute_dtype)}

    def giving(self, results: Collection[str]) -> "CrossEntropyStage":
        dtypes = tuple((name, np.dtype("i4") if name == "argmax" else self.head.dtype) for name in results)
        return dataclasses.replace(self, result_dtypes=dtypes)

    def on_shards(self, run: Run, operands: Arrays, shards: Shards) -> Arrays:
        if "vocab" not in shards.axes:
            return super().on_shards(run, operands, shards)
        axes, results = shards.axes["vocab"], self.results
        if shards.platform == "cpu":
            found = on_part_of_vocabulary(
                lambda arrays, names: run(self.giving(names), arrays), self.head, axes, operands, results
            )
        else:
            found = self._aligned(functools.partial(xla.in_unrolled_blocks, vocab_axes=axes), operands)
        return {name: shards.total(name, each) if name in GRADIENTS else each for name, each in found.items()}


def _accelerator_rows(operands: Arrays) -> int:
    """Between the limits, a block of logits is as large as dw."""
    depth = operands["x"].shape[-1]
    return min(max(depth if isinstance(depth, int) else 0, _LEAST_ACCELERATOR_ROWS), _MOST_ACCELERATOR_ROWS)


class CrossEntropyForward(CrossEntropyStage):
    name = "cross_entropy_forward"

    def as_product(self, operands: Avals) -> tuple[Sequence[Any], Any]:
        return forward_as_product(self.head.layer, operands)


class CrossEntropyBackward(CrossEntropyStage):
    """The same work, once the cotangents have given the coefficients."""

    name = "cross_entropy_backward"
