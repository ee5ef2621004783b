"""Arithmetic, concatenation and rounding, for any mix of dtypes."""

from jaxops.ops.arithmetic.functions import add, divide, multiply, subtract
from jaxops.ops.arithmetic.joining import concatenate
from jaxops.ops.arithmetic.rounding import stochastic_round

__all__ = ["add", "concatenate", "divide", "multiply", "stochastic_round", "subtract"]
