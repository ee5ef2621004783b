"""Convolutions with their bias and activation."""

from jaxops.ops.conv.functions import conv_general_dilated

__all__ = ["conv_general_dilated"]
