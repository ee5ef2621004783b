"""Fast mixed-precision training ops for JAX that round once."""

from jaxops.explain import explain
from jaxops.ops.arithmetic import add, divide, multiply, subtract
from jaxops.ops.concatenate import concatenate
from jaxops.ops.dropout import dropout, dropout_mask
from jaxops.ops.gated import gated, geglu, swiglu
from jaxops.ops.glu import glu
from jaxops.ops.linear import linear
from jaxops.ops.linear_grad import LinearGrads, linear_grad
from jaxops.policy import Policy, get_policy, half_dtype
from jaxops.settings import config

__all__ = [
    "LinearGrads",
    "Policy",
    "add",
    "concatenate",
    "config",
    "divide",
    "dropout",
    "dropout_mask",
    "explain",
    "gated",
    "geglu",
    "get_policy",
    "glu",
    "half_dtype",
    "linear",
    "linear_grad",
    "multiply",
    "subtract",
    "swiglu",
]
