"""The floating-point dtypes that ops accept, and the ones they compute in."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = FLOATS = tuple(
    np.dtype(scalar) for scalar in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
)
FLOATS_IN_WORDS = "float16, bfloat16, float32 or float64"
_FLOAT16_NORMAL, _FLOAT16_SPACING = 2.0**-14, 2.0**-24


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    """Promotes as `jax.numpy` does, even under strict promotion: mixing dtypes is what our ops are for."""
    return dtypes[0] if len(set(dtypes)) == 1 else working_dtype(*dtypes)


def working_dtype(*dtypes: np.dtype) -> np.dtype:
    """The dtype in which results are computed before their one rounding."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


@jax.jit
def jaxops_round_to_bfloat16(array: jax.Array) -> jax.Array:
    return lax.reduce_precision(array, 8, 7)


@jax.jit
def jaxops_round_to_float16(array: jax.Array) -> jax.Array:
    # reduce_precision has no subnormals.
    subnormal = lax.round(array / _FLOAT16_SPACING, lax.RoundingMethod.TO_NEAREST_EVEN) * _FLOAT16_SPACING
    return lax.select(lax.abs(array) < _FLOAT16_NORMAL, subnormal, lax.reduce_precision(array, 5, 10))


# `diagnose` knows these calls by their names.
FORCED_ROUNDINGS: dict[np.dtype, Callable[[jax.Array], jax.Array]] = {
    BFLOAT16: jaxops_round_to_bfloat16,
    FLOAT16: jaxops_round_to_float16,
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded_in_float32(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """A cast to 16 bits and back, which XLA would be free to skip. A wider dtype changes nothing."""
    return FORCED_ROUNDINGS[dtype](array) if dtype in FORCED_ROUNDINGS else array


rounded_in_float32.defjvp(lambda dtype, arrays, tangents: (rounded_in_float32(arrays[0], dtype), tangents[0]))


def stored_as(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """A cast that XLA won't skip, so it is this copy that all its readers share. It still fuses with them."""
    bits = jnp.finfo(dtype)
    return lax.reduce_precision(array.astype(dtype), bits.nexp, bits.nmant)


def result_dtype(*arrays: jax.Array) -> np.dtype:
    """The promoted dtype of arrays. Weakly typed ones, such as Python scalars, don't widen it."""
    strong = [array for array in arrays if not (isinstance(array, jax.Array) and jax.typeof(array).weak_type)]
    return common_dtype(*(array.dtype for array in strong or arrays))
