"""The bounds of docs/accuracy.md. Each takes what is expected, and returns a function that asserts it."""

from collections.abc import Callable

import numpy as np

from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.ops.specs.float64 import f64, sum_to
from jaxops.testing import assert_within_ulps, ulp_distance

Bound = Callable[[np.ndarray], None]

_FLUSHED = 2.0**-100
NORMWISE = {FLOAT32: 2e-5, FLOAT16: 7e-4, BFLOAT16: 5e-3}
# A norm would hide one wrong element among many. Rounding errors don't reach this multiple of its bound.
_OUTLIER = 8


def require(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _nearest(got: np.ndarray, dtype: np.dtype, exact: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Of the values within `slack` of `exact`, the one closest to `got`."""
    require(
        (got.dtype, got.shape) == (dtype, exact.shape), f"is {got.dtype}{got.shape}, not {dtype}{exact.shape}"
    )
    nearest = np.clip(f64(got), exact - slack, exact + slack)
    return np.where(np.isfinite(nearest), nearest, exact)


def elementwise(exact: np.ndarray, dtype: np.dtype, slack: np.ndarray | float = 0) -> Bound:
    def bound(got: np.ndarray) -> None:
        relative = 3e-5 * (dtype == FLOAT32)
        wanted = _nearest(got, dtype, exact, relative * np.abs(exact) + slack + _FLUSHED)
        assert_within_ulps(got, wanted, ulps=int(dtype != FLOAT32))
        inexact = np.count_nonzero(ulp_distance(got, wanted))
        require(inexact <= got.size / 100, f"{inexact} of {got.size} elements aren't correctly rounded")

    return bound


def summed(terms: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> Bound:
    """Rounded once, apart from what adding the terms in float32 may lose."""
    if terms.shape == shape:
        return elementwise(terms, dtype)
    exact, sizes = sum_to(terms, shape), sum_to(np.abs(terms), shape)
    return lambda got: assert_within_ulps(got, _nearest(got, dtype, exact, 1e-6 * sizes), ulps=0)


def product(exact: np.ndarray, dtype: np.dtype, compute: np.dtype) -> Bound:
    """An infinity may become NaN: a matrix unit can multiply float32 in parts, some of which are 0."""

    def bound(got: np.ndarray) -> None:
        limit, finite = NORMWISE[compute], np.isfinite(f64(exact.astype(dtype)))
        typical = np.sqrt(np.square(exact[finite]).sum() / max(finite.sum(), 1))
        wanted = _nearest(got, dtype, exact, _OUTLIER * limit * (typical + np.abs(exact)))
        assert_within_ulps(got, np.where(finite | np.isfinite(f64(got)), wanted, f64(got)), ulps=0)
        error, size = np.linalg.norm((f64(got) - exact)[finite]), np.linalg.norm(exact[finite])
        require(error <= limit * size, f"is off by {error / size:.1e} norm-wise, over {limit:.0e}")

    return bound
