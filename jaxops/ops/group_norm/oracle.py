"""A group norm and its gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.activations.oracle import activate
from jaxops.ops.specs.float64 import f64


def group_norm(
    x: Any,
    scale: Any,
    bias: Any,
    residual: Any,
    dout: Any,
    groups: int,
    epsilon: float = 1e-6,
    activation: str | None = None,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The results, and the sizes of the terms that make each. dscale and dbias come before their sums."""
    x, scale, bias, residual, dout = map(f64, (x, scale, bias, residual, dout))

    def mean(array: np.ndarray) -> np.ndarray:
        grouped = array.reshape(len(x), -1, groups, x.shape[-1] // groups)
        return np.broadcast_to(grouped.mean((1, 3), keepdims=True), grouped.shape).reshape(x.shape)

    deviation = np.sqrt(mean((x - mean(x)) ** 2) + epsilon)
    unit = (x - mean(x)) / deviation
    out, slope = activate(activation, unit * scale + bias + residual)
    g = dout * slope
    dx = (g * scale - mean(g * scale) - unit * mean(g * scale * unit)) / deviation
    # A unit's error is relative to 1, and the pre-activation's error moves a slope by about as much.
    unit_size = np.abs(unit) + 1
    z_size = unit_size * np.abs(scale) + np.abs(bias) + np.abs(residual)
    g_size = np.abs(dout) * (1 if activation in (None, "relu") else 1 + z_size)
    scaled = g_size * np.abs(scale)
    dx_size = (scaled + mean(scaled) + unit_size * mean(scaled * unit_size)) / deviation
    return (
        {"out": out, "dx": dx, "dscale": g * unit, "dbias": g, "dresidual": g},
        {"out": z_size, "dx": dx_size, "dscale": g_size * unit_size, "dbias": g_size, "dresidual": g_size},
    )
