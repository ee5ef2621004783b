"""Arithmetic and its gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.specs.float64 import f64


@np.errstate(all="ignore")
def arithmetic(op: str, x: Any, y: Any, dout: Any) -> tuple[np.ndarray, ...]:
    """out, dx, dy, before any sum along a broadcast"""
    x, y, g = np.broadcast_arrays(f64(x), f64(y), f64(dout))
    return {
        "add": (x + y, g, g),
        "subtract": (x - y, g, -g),
        "multiply": (x * y, g * y, g * x),
        "divide": (x / y, g / y, -g * x / y**2),
    }[op]
