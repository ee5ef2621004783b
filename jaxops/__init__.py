"""Fast mixed-precision training ops for JAX that round once."""

from jaxops.explain import explain
from jaxops.ops.linear import linear
from jaxops.ops.linear_grad import LinearGrads, linear_grad
from jaxops.policy import Policy, get_policy, half_dtype
from jaxops.settings import config

__all__ = [
    "LinearGrads",
    "Policy",
    "config",
    "explain",
    "get_policy",
    "half_dtype",
    "linear",
    "linear_grad",
]
