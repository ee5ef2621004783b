"""Dropout, with a mask that is the same on every device."""

from jaxops.ops.dropout.functions import dropout, dropout_mask

__all__ = ["dropout", "dropout_mask"]
