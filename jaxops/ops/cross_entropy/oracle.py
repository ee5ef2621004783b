"""`linear_cross_entropy` and its gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.specs.float64 import f64


def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    dout: Any,
    bias: Any = None,
    transpose_w: bool = False,
    weights: Any = 1.0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    reduction: str = "mean",
) -> dict[str, np.ndarray]:
    """out, dx, dw, dbias, dweights"""
    x, w, labels = f64(x), f64(w).T if transpose_w else f64(w), np.asarray(labels)
    z, slope = x @ w + (0 if bias is None else f64(bias)), 1.0
    if soft_cap is not None:
        z, slope = np.where(z == -np.inf, z, soft_cap * np.tanh(z / soft_cap)), np.cosh(z / soft_cap) ** -2
    lse = np.logaddexp.reduce(z, axis=-1, keepdims=True)
    targets = (1 - label_smoothing) * (
        labels[..., None] == np.arange(w.shape[1])
    ) + label_smoothing / w.shape[1]
    losses = (targets * np.where(targets > 0, lse - z, 0)).sum(-1) + z_loss * lse[..., 0] ** 2

    counts = labels != ignore_index
    shares = f64(weights) * counts
    divisor = shares.sum() if reduction == "mean" else 1.0
    out = shares * losses if reduction == "none" else (shares * losses).sum() / divisor
    dz = (
        (f64(dout) * shares / divisor)[..., None]
        * (np.exp(z - lse) * (1 + 2 * z_loss * lse) - targets)
        * slope
    )
    tokens = list(range(labels.ndim))
    dw = np.tensordot(x, dz, (tokens, tokens))
    return {
        "out": np.asarray(out),
        "dx": dz @ w.T,
        "dw": dw.T if transpose_w else dw,
        "dbias": dz.sum(tuple(tokens)),
        "dweights": f64(dout) * counts * (losses - (out if reduction == "mean" else 0)) / divisor,
    }
