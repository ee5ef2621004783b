"""`ragged_dot` and its gradients in float64, one group at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.ops.specs.float64 import f64, rounded


def ragged_dot(
    x: Any, w: Any, sizes: Sequence[int], dout: Any, compute: Any = None
) -> tuple[np.ndarray, ...]:
    """out, dx, dw"""
    x, w = (f64(a) if compute is None else rounded(a, compute) for a in (x, w))
    out, dx, dw, start = np.zeros(np.shape(dout)), np.zeros_like(x), np.zeros_like(w), 0
    for group, size in enumerate(sizes):
        rows = slice(start, start := start + max(int(size), 0))
        own = f64(dout)[rows]
        out[rows], dx[rows], dw[group] = x[rows] @ w[group], own @ w[group].T, x[rows].T @ own
    return out, dx, dw
