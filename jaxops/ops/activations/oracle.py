"""The activations in float64, by their textbook formulas and not those of `formulas.py`."""

import math
from typing import Any

import numpy as np

from jaxops.ops.specs.float64 import f64

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_SLOPE_ROOTS = {"silu": -1.2785, "gelu": -0.7518, "gelu_tanh": -0.7525}


def _sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z))


@np.errstate(all="ignore")
def activate(name: str | None, z: Any) -> tuple[np.ndarray, np.ndarray]:
    """The value and the derivative, with their limits at infinity."""
    z = f64(z)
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


@np.errstate(invalid="ignore")
def root_slack(name: str, z: Any) -> np.ndarray:
    """How far off the derivative may be: 2e-7 near its root."""
    return 2e-7 * (np.abs(f64(z) - _SLOPE_ROOTS.get(name, np.nan)) < 0.05)
