"""`linear` and its gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.activations.oracle import activate
from jaxops.ops.specs.float64 import f64, rounded


def linear(
    x: Any,
    w: Any,
    bias: Any,
    dout: Any,
    activation: str | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    compute: Any = None,
) -> tuple[np.ndarray, ...]:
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
