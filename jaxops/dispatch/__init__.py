"""Connects ops to kernels, and to JAX's transformations. docs/internals.md has the overview."""

from jaxops.dispatch.op import Op, Run, Wanted
from jaxops.dispatch.op_call import apply

__all__ = ["Op", "Run", "Wanted", "apply"]
