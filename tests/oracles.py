"""What results should be, in float64 NumPy and SciPy. Nothing here comes from jaxops or JAX."""

import ml_dtypes
import numpy as np
from scipy.special import expit, ndtr

F16, BF16, F32 = DTYPES = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32)))
HALVES = (F16, BF16)
ACTIVATIONS = ("relu", "squared_relu", "sigmoid", "silu", "gelu", "gelu_tanh")


def f64(array):
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.asarray(array).astype(np.float64)


def rounded(exact, dtype):
    """To nearest even, in one step: NumPy reaches bfloat16 by way of float32, which rounds twice."""
    exact, info = f64(exact), ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        result = np.where(np.isfinite(exact), np.rint(exact / ulp(exact, dtype)) * ulp(exact, dtype), exact)
        return np.where(np.abs(result) > float(info.max), exact * np.inf, result)


def ulp(x, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(x == 0, info.minexp, np.frexp(x)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)


@np.errstate(all="ignore")
def activate(name, z):
    """The value and the derivative, with their limits at infinity."""
    z = f64(z)
    if name is None:
        return z, np.ones_like(z)
    if name in ("relu", "squared_relu"):
        positive = np.maximum(z, 0)
        return (positive, np.sign(positive)) if name == "relu" else (positive**2, 2 * positive)
    if name == "sigmoid":
        return expit(z), expit(z) * expit(-z)
    if name == "gelu":
        cdf, density = ndtr(z), np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    else:
        scale = 2 * np.sqrt(2 / np.pi)
        u, du = (z, 1) if name == "silu" else (scale * (z + 0.044715 * z**3), scale * (1 + 0.134145 * z**2))
        cdf, density = expit(u), expit(u) * expit(-u) * du
    return np.where(z == -np.inf, 0, z * cdf), np.where(np.isinf(z), cdf, cdf + z * density)


def linear(x, w, bias, dout, activation=None, transpose_x=False, transpose_w=False, compute=None):
    """out, dx, dw, dbias"""
    x, w = (f64(a) if compute is None else rounded(a, compute) for a in (x, w))
    x = np.moveaxis(x, 0, -1) if transpose_x else x
    w = w.T if transpose_w else w
    out, slope = activate(activation, x @ w + (0 if bias is None else f64(bias)))
    dz = f64(dout) * slope
    rows = list(range(dz.ndim - 1))
    dx, dw = dz @ w.T, np.tensordot(x, dz, (rows, rows))
    return (
        out,
        np.moveaxis(dx, -1, 0) if transpose_x else dx,
        dw.T if transpose_w else dw,
        dz.sum(tuple(rows)),
    )
