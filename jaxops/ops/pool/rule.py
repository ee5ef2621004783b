"""The forward and backward of a max pool, which saves its input as JAX's does."""

import dataclasses

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.ops.pool.stages import PoolAxis, PoolBackward, PoolForward, pool_labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxPool(Op):
    name = "max_pool"
    reads_exactly = True
    axes: tuple[PoolAxis, ...]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        return run(PoolForward(axes=self.axes, result_dtypes=(("out", self.out_dtype),)), operands), operands

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = PoolBackward(axes=self.axes, result_dtypes=gradient_dtypes(wanted, ("x",)))
        return by_operand(run(stage, saved | {"dout": cotangents["out"]}))

    def labels(self, shapes: Shapes) -> AxisLabels:
        return pool_labels(self.axes, len(shapes["x"]))
