"""The gated ops and their gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.activations.oracle import activate
from jaxops.ops.linear.oracle import linear
from jaxops.ops.specs.float64 import f64, rounded


@np.errstate(all="ignore")
def gated(gate: Any, up: Any, dout: Any, activation: str) -> tuple[np.ndarray, ...]:
    """out, dgate, dup, before any sum along a broadcast"""
    value, slope = activate(activation, gate)
    return value * f64(up), f64(dout) * f64(up) * slope, f64(dout) * value


def gated_mlp(
    x: Any, w_gate: Any, w_up: Any, w_down: Any, dout: Any, activation: str, compute: Any = np.float64
) -> tuple[np.ndarray, ...]:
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
