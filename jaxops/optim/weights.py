"""How one parameter, its float32 weight and its update relate."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.dtypes import BFLOAT16, FLOAT16, FLOAT32

# Adding it changes no value. Adding 0.0 would change -0.0.
NO_CHANGE = -0.0
# The most that rounding to 16 bits moves a value: a share of it in bfloat16, and an amount near float16's 0.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.0**-8, 2.0**-25


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    )


def is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (FLOAT16, BFLOAT16)


def widened(leaf: Any) -> Any:
    return leaf.astype(FLOAT32) if is_half(leaf) else leaf


def weight_of(param: Array, master: Array | None) -> Array:
    """The master, wherever the parameter is still a rounding of it. Elsewhere the user has changed it."""
    if master is None:
        return widened(param)
    wide = param.astype(FLOAT32)
    agrees = jnp.abs(wide - master) <= _RELATIVE_ROUNDING * jnp.abs(master) + _ABSOLUTE_ROUNDING
    return jnp.where(agrees & jnp.isfinite(master), master, wide)


def change_towards(target: Array, param: Array) -> Array:
    """An infinity that stays where it is would otherwise change by NaN."""
    wide = param.astype(FLOAT32)
    return jnp.where(target == wide, NO_CHANGE, target - wide)
