"""The elementwise steps that the analyses compute for themselves, with NumPy or with `jax.numpy`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.ir.jaxprs import Equation

_ALL = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not one_minus_square or
    polygamma pow reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""
# With those that the analyses can't compute.
PRIMITIVES = frozenset(_ALL.split())
COMPARISONS = {
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "ne": "not_equal",
}
_FUNCTIONS = {
    **COMPARISONS,
    **{name: name for name in ("abs", "add", "exp", "log", "sqrt", "square")},
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert"},
    **{"max": "maximum", "min": "minimum"},
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda numpy, eqn, x: x,
    "integer_pow": lambda numpy, eqn, x: x ** eqn.params["y"],
    "rsqrt": lambda numpy, eqn, x: 1 / numpy.sqrt(x),
    "select_n": lambda numpy, eqn, which, no, yes: numpy.where(which, yes, no),
}
NAMES = frozenset((*_FUNCTIONS, *_OTHERS))


def is_real(dtype: Any) -> bool:
    """Of a kind that both libraries convert and compute alike."""
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def is_computable(eqn: Equation) -> bool:
    name = eqn.primitive.name
    if name not in NAMES or not all(is_real(var.aval.dtype) for var in (*eqn.invars, *eqn.outvars)):
        return False
    if name == "select_n":
        return len(eqn.invars) == 3 and eqn.invars[0].aval.dtype == np.bool_
    # JAX's integers divide toward zero.
    return name not in ("div", "integer_pow", "pow") or jnp.issubdtype(
        eqn.outvars[0].aval.dtype, jnp.floating
    )


@np.errstate(all="ignore")
def computed(eqn: Equation, operands: Sequence[Any], numpy: Any = np) -> Any:
    """The operands need only broadcast together."""
    name = eqn.primitive.name
    result = (
        _OTHERS[name](numpy, eqn, *operands)
        if name in _OTHERS
        else getattr(numpy, _FUNCTIONS[name])(*operands)
    )
    return numpy.asarray(result).astype(eqn.outvars[0].aval.dtype)
