"""Batch, group and instance norms, with a residual sum and an activation after them."""

from jaxops.ops.group_norm.functions import batch_norm, group_norm

__all__ = ["batch_norm", "group_norm"]
