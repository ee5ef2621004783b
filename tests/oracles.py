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


@np.errstate(all="ignore")
def gated(gate, up, dout, activation):
    """out, dgate, dup, before any sum along a broadcast"""
    value, slope = activate(activation, gate)
    return value * f64(up), f64(dout) * f64(up) * slope, f64(dout) * value


def gated_mlp(x, w_gate, w_up, w_down, dout, activation, compute=np.float64):
    """out, dx, dw_gate, dw_up, dw_down, with the inputs and the hidden arrays held in `compute`"""
    x, w_gate, w_up, w_down = (rounded(a, compute) for a in (x, w_gate, w_up, w_down))
    gate, up = (rounded(x @ w, compute) for w in (w_gate, w_up))
    dhidden = rounded(f64(dout) @ w_down.T, compute)
    hidden, dgate, dup = (rounded(a, compute) for a in gated(gate, up, dhidden, activation))
    out, _, dw_down, _ = linear(hidden, w_down, None, dout)
    (_, by_gate, dw_gate, _), (_, by_up, dw_up, _) = (
        linear(x, w_gate, None, dgate),
        linear(x, w_up, None, dup),
    )
    return out, by_gate + by_up, dw_gate, dw_up, dw_down


@np.errstate(all="ignore")
def arithmetic(op, x, y, dout):
    """out, dx, dy, before any sum along a broadcast"""
    x, y, g = np.broadcast_arrays(f64(x), f64(y), f64(dout))
    return {
        "add": (x + y, g, g),
        "subtract": (x - y, g, -g),
        "multiply": (x * y, g * y, g * x),
        "divide": (x / y, g / y, -g * x / y**2),
    }[op]


def sum_to(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + tuple(shape)
    return terms.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def threefry(key, counter):
    """Threefry-2x32-20, round by round as in the paper. Its known answers are in test_dropout_mask.py."""
    low = 2**32 - 1
    keys = [int(key[0]), int(key[1]), int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA]
    a, b = (np.asarray(word, np.int64) for word in counter)
    for round_ in range(21):
        if round_ % 4 == 0:
            s = round_ // 4
            a, b = (a + keys[s % 3]) & low, (b + keys[(s + 1) % 3] + s) & low
        if round_ < 20:
            rotation = (13, 15, 26, 6, 17, 29, 16, 24)[round_ % 8]
            a = (a + b) & low
            b = ((b << rotation) & low | b >> (32 - rotation)) ^ a
    return a, b


def keep(key, row, column, rate):
    """docs/dropout.md"""
    group, field, lane = column // 128, column // 32 % 4, column % 32
    a, b = threefry(key, np.broadcast_arrays(32 * group + lane, row))
    return (np.where(field < 2, a, b) >> 16 * (field % 2)) % 65536 >= round(float(np.float32(rate)) * 65536)


def mask(key, shape, rate, broadcast_dims=()):
    small = [
        1 if axis in np.array(broadcast_dims) % max(len(shape), 1) else size
        for axis, size in enumerate(shape)
    ] or [1]
    rows = np.arange(np.prod(small[:-1], dtype=int)).reshape(*small[:-1], 1)
    return np.broadcast_to(keep(key, rows, np.arange(small[-1]), rate), shape or (1,)).reshape(shape)
