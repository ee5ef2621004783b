"""Products in which each group of rows has a weight of its own, as in a mixture of experts."""

from jaxops.ops.ragged.functions import ragged_dot

__all__ = ["ragged_dot"]
