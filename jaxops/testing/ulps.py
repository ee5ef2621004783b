"""Counts the floating-point values between two numbers. It uses NumPy, since XLA flushes subnormals."""

from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike


def is_float(array: Any) -> bool:
    return hasattr(array, "shape") and jnp.issubdtype(getattr(array, "dtype", bool), jnp.floating)


def widened(array: ArrayLike) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.asarray(array).astype(np.float64)


def _rank(values: np.ndarray, info: Any) -> np.ndarray:
    """How many steps above zero each magnitude is, once rounded to nearest even.

    A cast would round twice, since NumPy reaches bfloat16 by way of float32.
    """
    size = np.where(np.isfinite(values), np.abs(values), 0)
    exponent = np.where(size < float(info.tiny), info.minexp, np.frexp(size)[1] - 1)
    significand = np.rint(np.ldexp(size, info.nmant - exponent)).astype(np.int64)
    return ((exponent.astype(np.int64) - info.minexp) << info.nmant) + significand


def ulp_distance(actual: ArrayLike, expected: ArrayLike) -> np.ndarray:
    """The steps in `actual`'s dtype from each element to the correctly rounded value of `expected`.

    Zeros of either sign are equal, and so are NaNs. A NaN or infinity is infinitely far from anything else.

    Args:
        actual: A floating-point array.
        expected: Real numbers of the same shape, best in float64.

    Returns:
        A float64 array of whole numbers and infinities.

    Example:
        >>> import jax.numpy as jnp, jaxops.testing
        >>> jaxops.testing.ulp_distance(jnp.array([256, 260, jnp.nan], jnp.bfloat16), [256.9, 256, 1])
        array([ 0.,  2., inf])
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if not is_float(actual):
        raise TypeError(f"actual must be a floating-point array; got {actual.dtype}")
    if not (is_float(expected) or jnp.isdtype(expected.dtype, ("bool", "integral"))):
        raise TypeError(f"expected must hold real numbers; got {expected.dtype}")
    if actual.shape != expected.shape:
        raise ValueError(f"expected must have actual's shape {actual.shape}; got {expected.shape}")

    info = ml_dtypes.finfo(actual.dtype)
    ours, exact = widened(actual), widened(expected)
    our_rank, exact_rank = _rank(ours, info), _rank(exact, info)
    exact = np.where(exact_rank > _rank(widened(info.max), info), np.copysign(np.inf, exact), exact)
    # float64's ranks need 63 bits: a float would blur their difference, and an integer can't hold their sum.
    steps = np.where(
        np.signbit(ours) == np.signbit(exact), np.abs(our_rank - exact_rank), 1.0 * our_rank + exact_rank
    )
    same = (ours == exact) | (np.isnan(ours) & np.isnan(exact))
    return np.where(np.isfinite(ours) & np.isfinite(exact), steps, np.where(same, 0, np.inf))
