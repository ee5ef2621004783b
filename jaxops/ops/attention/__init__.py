"""Attention that never stores its scores."""

from jaxops.ops.attention.functions import dot_product_attention

__all__ = ["dot_product_attention"]
