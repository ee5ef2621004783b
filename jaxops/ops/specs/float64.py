"""What the oracles share. Like them, it is NumPy alone, and takes nothing from JAX or from the kernels."""

from typing import Any

import ml_dtypes
import numpy as np


def f64(array: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.asarray(array).astype(np.float64)


def ulp(x: np.ndarray, dtype: Any) -> np.ndarray:
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(x == 0, info.minexp, np.frexp(x)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)


@np.errstate(all="ignore")
def rounded(array: Any, dtype: Any) -> np.ndarray:
    """To nearest even, in one step: NumPy reaches bfloat16 by way of float32, which rounds twice."""
    exact = f64(array)
    step = ulp(exact, dtype)
    result = np.where(np.isfinite(exact), np.rint(exact / step) * step, exact)
    return np.where(np.abs(result) > float(ml_dtypes.finfo(dtype).max), exact * np.inf, result)


def sum_to(terms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sums along the axes over which an array of this shape was broadcast."""
    padded = (1,) * (terms.ndim - len(shape)) + tuple(shape)
    return terms.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
