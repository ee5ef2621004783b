"""Connects ops to kernels, and to JAX's transformations. docs/internals.md has the overview."""

from jaxops.dispatch.op import Labels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes, labels_except
from jaxops.dispatch.op_call import apply

__all__ = [
    "Labels",
    "Op",
    "Run",
    "Shapes",
    "Wanted",
    "apply",
    "by_operand",
    "gradient_dtypes",
    "labels_except",
]
