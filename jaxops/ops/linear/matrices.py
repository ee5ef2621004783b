"""Calls a linear layer's handlers, which take matrices."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxops.backends.native.call import call
from jaxops.backends.stage import Arrays, Shape
from jaxops.ops.linear.layer import SAVED, Layer, matrix_sizes
from jaxops.ops.linear.stages import LinearBackward

_ACCUMULATORS = {"w_sum": "dw", "bias_sum": "dbias"}


def call_on_matrices(
    target: str,
    layer: Layer,
    sizes: tuple[Shape, int, int],
    operands: Arrays,
    dtypes: dict[str, Any],
    call: Callable[..., Arrays] = call,
) -> Arrays:
    """The rows are flattened for the handler, and restored in its results."""
    rows, k, n = sizes
    m = math.prod(rows)

    def shape(name: str, rows: Shape) -> Shape:
        if name in ("x", "dx"):
            return (k, *rows) if layer.transpose_x else (*rows, k)
        if name in ("w", "dw", "w_sum"):
            return (n, k) if layer.transpose_w else (k, n)
        return (n,) if name in ("bias", "dbias", "bias_sum") else (*rows, n)

    activation = layer.activation or "identity"
    if "slope" in operands:
        activation = "saved"
        operands = {"preactivation" if name == "slope" else name: each for name, each in operands.items()}
    results = call(
        target,
        {name: x if name == "w" else x.reshape(shape(name, (m,))) for name, x in operands.items()},
        {name: (shape(name, (m,)), dtype) for name, dtype in dtypes.items()},
        _ACCUMULATORS,
        m=m,
        k=k,
        n=n,
        transpose_x=layer.transpose_x,
        transpose_w=layer.transpose_w,
        compute_dtype=layer.compute_dtype.name,
        activation=activation,
    )
    return {name: result.reshape(shape(name, rows)) for name, result in results.items()}


def backward_epilogue(stage: LinearBackward, operands: Arrays) -> tuple[Array, Arrays]:
    """On the CPU: dz for the products, and dbias if the stage asks for it."""
    layer = stage.layer
    dtypes = {"dbias": stage.dtypes["dbias"]} if "dbias" in stage.results else {}
    if layer.activation and stage.results != ("dbias",):
        dtypes["dz"] = layer.compute_dtype
    inputs = {name: x for name, x in operands.items() if name in ("dout", "bias_sum", *SAVED)}
    sizes = matrix_sizes(layer, operands)
    results = (
        call_on_matrices("jaxops_linear_backward_epilogue", layer, sizes, inputs, dtypes) if dtypes else {}
    )
    return results.pop("dz", operands["dout"]), results
