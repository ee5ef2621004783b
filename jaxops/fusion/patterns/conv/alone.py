"""One convolution, or one of its gradients, on our kernels. Autocast's own product differentiates it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Shape
from jaxops.base.settings import Settings
from jaxops.dispatch.kernel_call import run
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.conv.stages import ConvBackward, ConvForward
from jaxops.ops.linear.layer import Layer

_OPERANDS = {"out": ("x", "w"), "dx": ("dout", "w"), "dw": ("dout", "x")}


def on_our_kernels(
    settings: Settings,
    params: Mapping[str, Any],
    result: str,
    shape: Shape,
    a: Array,
    b: Array,
    half: np.dtype,
    dtype: np.dtype,
) -> Array:
    """`result` is "out", "dx" or "dw". A gradient has this `shape`, and `a` is then the cotangent."""
    operands = dict(zip(_OPERANDS[result], (a, b), strict=True))
    geometry = Geometry.of(
        params, *(operands[name].shape if name in operands else shape for name in ("x", "w"))
    )
    may_round = result != "out" or dtype == half
    layer = Layer(
        activation=None,
        transpose_x=False,
        transpose_w=False,
        compute_dtype=half,
        precision=lax.Precision.DEFAULT,
        may_round=may_round,
    )
    stage = (ConvForward if result == "out" else ConvBackward)(
        layer=layer, geometry=geometry, result_dtypes=((result, dtype),)
    )
    return run(settings, stage, operands)[result]
