"""A matrix product with its bias and activation, and its gradients."""

from jaxops.ops.linear.functions import linear
from jaxops.ops.linear.grad import LinearGrads, linear_grad

__all__ = ["LinearGrads", "linear", "linear_grad"]
