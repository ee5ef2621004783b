"""What results should be, in float64. It is NumPy alone, and shares no formula with the kernels."""

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_SLOPE_ROOTS = {"silu": -1.2785, "gelu": -0.7518, "gelu_tanh": -0.7525}


def _sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


def activate(name: str | None, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the derivative, with their limits at infinity."""
    if name is None:
        return z, np.ones_like(z)
    if name in ("relu", "squared_relu"):
        positive = np.maximum(z, 0)
        return (positive, np.sign(positive)) if name == "relu" else (positive**2, 2 * positive)
    if name == "sigmoid":
        return _sigmoid(z), _sigmoid(z) * _sigmoid(-z)
    if name == "gelu":
        cdf, density = _erfc(-z / math.sqrt(2)) / 2, np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    else:
        scale, cubic = {"silu": (1, 0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715)}[name]
        u = np.where(np.isinf(z), z, scale * (z + cubic * z**3))
        cdf, density = _sigmoid(u), _sigmoid(u) * _sigmoid(-u) * scale * (1 + 3 * cubic * z**2)
    return np.where(z == -np.inf, 0, z * cdf), np.where(np.isinf(z), cdf, cdf + z * density)


def near_slope_root(name: str, z: np.ndarray) -> np.ndarray:
    return np.abs(z - _SLOPE_ROOTS.get(name, np.nan)) < 0.05


def arithmetic(op: str, x: np.ndarray, y: np.ndarray, dout: np.ndarray) -> tuple[np.ndarray, ...]:
    """out, dx and dy, before any sum along a broadcast."""
    return {
        "add": (x + y, dout, dout),
        "subtract": (x - y, dout, -dout),
        "multiply": (x * y, dout * y, dout * x),
        "divide": (x / y, dout / y, -dout * x / y**2),
    }[op]


def dropout_mask(key: tuple[int, int], shape: tuple[int, ...], rate: float) -> np.ndarray:
    """As docs/dropout.md defines it, with Threefry-2x32 written round by round."""
    row, column = np.indices((math.prod(shape[:-1]), shape[-1]), np.int64)
    a, b, word = column // 128 * 32 + column % 32, row, 2**32
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    for step in range(21):
        if step % 4 == 0:
            a, b = (a + keys[step // 4 % 3]) % word, (b + keys[(step // 4 + 1) % 3] + step // 4) % word
        if step < 20:
            rotation = (13, 15, 26, 6, 17, 29, 16, 24)[step % 8]
            a = (a + b) % word
            b = ((b << rotation) % word | b >> (32 - rotation)) ^ a
    field = column // 32 % 4
    bits = (np.where(field < 2, a, b) >> 16 * (field % 2)) % 2**16
    return (bits >= round(rate * 2**16)).reshape(shape)
