"""Argument checks whose errors show the value received and what is allowed."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.base.dtypes import FLOATS, FLOATS_IN_WORDS
from jaxops.base.packed import guarded, is_packed


def one_of(argument: str, value: Any, allowed: Collection[str]) -> str:
    """Returns the allowed name that `value` spells, whatever its case or surrounding spaces."""
    if isinstance(value, str) and (name := value.strip().lower()) in allowed:
        return name
    raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def flag(argument: str, value: Any) -> bool:
    """Refuses tracers, and strings such as "false", which would count as true."""
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{argument} must be True or False, and static under jit; got {value!r}")


def number(
    argument: str, value: Any, allowed: str = "finite", least: float = -math.inf, most: float = math.inf
) -> float:
    """A finite one, which may be in an array of no axes."""
    is_concrete = isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(
        value, jax.core.Tracer
    )
    is_scalar = is_concrete and not value.shape and jnp.isdtype(value.dtype, ("integral", "real floating"))
    if isinstance(value, bool) or not (is_scalar or isinstance(value, int | float)):
        raise TypeError(f"{argument} must be a number, and static under jit; got {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{argument} must be {allowed}; got {value}")
    return float(value)


def soft_cap(value: Any) -> float | None:
    return None if value is None else number("soft_cap", value, "None, or from 1e-30 to 1e30", 1e-30, 1e30)


def float_dtype(argument: str, value: Any) -> np.dtype:
    """Returns the dtype as JAX will store it: float64 becomes float32 unless 64-bit types are on."""
    message = f"{argument} must be {FLOATS_IN_WORDS}; got "
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(message + repr(value)) from None
    if value is None or dtype not in FLOATS:
        raise TypeError(message + str(value and dtype))
    return jax.dtypes.canonicalize_dtype(dtype)


def float_array(argument: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(f"{argument} must be an array; got {type(value).__name__}")
    if not isinstance(value, float) and value.dtype not in FLOATS:
        raise TypeError(f"{argument} must be {FLOATS_IN_WORDS}; got {value.dtype}")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def weight(argument: str, value: Any) -> jax.Array:
    """Like `float_array`, but it may be a `QuantizedArray`, which ops hand on to their kernels."""
    return guarded(argument, value) if is_packed(value) else float_array(argument, value)  # type: ignore[return-value]


def shaped_array(argument: str, value: Any, shape: tuple[int, ...], why: str) -> jax.Array:
    array = float_array(argument, value)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, {why}; got {array.shape}")
    return array


def axis_index(argument: str, value: Any, shape: tuple[int, ...]) -> int:
    """Returns the axis counted from the end, where `vmap` can't move it."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{argument} must be an integer, and static under jit; got {value!r}")
    if not -len(shape) <= value < len(shape):
        raise ValueError(f"{argument}={value} is out of range for shape {shape}, which has {len(shape)} axes")
    return int(value) % len(shape) - len(shape)


def broadcast_shape(**arrays: jax.Array) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"shapes must broadcast together; got {shapes}") from None


def array_or_scalar(argument: str, value: Any) -> jax.Array:
    """Like `float_array`, but a Python integer, or what jit makes of one, becomes a weakly typed float."""
    if isinstance(value, int):
        value = float(value)
    elif (
        isinstance(value, jax.Array)
        and jax.typeof(value).weak_type
        and jnp.issubdtype(value.dtype, jnp.integer)
    ):
        value = value * 1.0
    return float_array(argument, value)


def random_key(key: Any) -> jax.Array:
    """One typed key, or the words of a legacy one."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if is_array and key.dtype == np.uint32 and key.shape in ((2,), (4,)):
        return jnp.asarray(key)
    received = f"{key.dtype} with shape {key.shape}" if is_array else repr(key)
    raise TypeError(f"key must be one key from jax.random.key or jax.random.PRNGKey; got {received}")
