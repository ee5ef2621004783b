"""Connects ops to kernels, and to JAX's transformations. docs/contributing/internals.md has the overview."""

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Run
from jaxops.dispatch.op import Op, Wanted, by_operand, gradient_dtypes, labels_except
from jaxops.dispatch.op_call import apply

__all__ = [
    "AxisLabels",
    "Op",
    "Run",
    "Shapes",
    "Wanted",
    "apply",
    "by_operand",
    "gradient_dtypes",
    "labels_except",
]
