"""The norms and their gradients in float64."""

from typing import Any

import numpy as np

from jaxops.ops.specs.float64 import f64


@np.errstate(all="ignore")
def norm(
    centres: bool,
    x: Any,
    dout: Any,
    scale: Any = None,
    bias: Any = 0,
    residual: Any = 0,
    dsum: Any = 0,
    epsilon: float = 1e-6,
    scale_offset: float = 0,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each result and gradient, with dscale and dbias before their sums over the rows.

    Then, for each, the size of the terms that are added to give it, which may cancel.
    """

    def mean(array: np.ndarray) -> np.ndarray:
        return array.sum(-1, keepdims=True) / array.shape[-1]

    total, dout = f64(x) + f64(residual), f64(dout)
    centred = total - mean(total) if centres else total
    deviation = np.sqrt(mean(centred**2) + epsilon)
    unit, gain = centred / deviation, 1 if scale is None else scale_offset + f64(scale)
    dunit = dout * gain
    dcentred = (dunit - unit * mean(dunit * unit)) / deviation
    dx = (dcentred - mean(dcentred) if centres else dcentred) + f64(dsum)
    exact = {"out": unit * gain + f64(bias), "sum": total, "dx": dx, "dscale": dout * unit, "dbias": dout}

    unit, dunit = np.abs(unit) + centres * mean(np.abs(unit)), np.abs(dunit)
    sizes = {
        "out": unit * np.abs(gain) + np.abs(f64(bias)),
        "sum": np.zeros_like(total),
        "dx": (dunit + centres * mean(dunit) + unit * mean(dunit * unit)) / deviation + np.abs(f64(dsum)),
        "dscale": np.abs(dout) * unit,
        "dbias": np.abs(dout),
    }
    return exact | {"dresidual": dx}, sizes | {"dresidual": sizes["dx"]}
