"""`linear` in Pallas: the forward as a product, and both epilogues as sweeps around XLA's products."""

import functools
import math

from jax import Array

from jaxops.backends.pallas.device import Multiplied, Multiply, RunSweep, Swept
from jaxops.backends.pallas.product import Product
from jaxops.backends.pallas.sweep import ROWS, Sweep, matrix
from jaxops.backends.stage import Arrays, Avals
from jaxops.ops.activations import ACTIVATIONS, saved_slope, slope_from
from jaxops.ops.linear import xla
from jaxops.ops.linear.layer import SAVED, matrix_sizes
from jaxops.ops.linear.stages import LinearBackward, LinearForward, why_no_epilogue


def _epilogue(activation: str | None, product: Array, bias: Array | None = None) -> Arrays:
    z = product if bias is None else product + bias
    if not activation:
        return {"out": z, "preactivation": z}
    value, slope = ACTIVATIONS[activation](z)
    return {"out": value, "preactivation": z, "slope": saved_slope(slope)}


def _forward(multiply: Multiply, stage: LinearForward, operands: Arrays) -> Arrays:
    layer, (rows, k, n) = stage.layer, matrix_sizes(stage.layer, operands)
    m = math.prod(rows)
    x, w = (operands[name].astype(layer.compute_dtype) for name in ("x", "w"))
    product = Product(
        name=stage.name,
        x=x.reshape((k, m) if layer.transpose_x else (m, k)),
        w=w,
        transpose_x=layer.transpose_x,
        transpose_w=layer.transpose_w,
        precision=layer.precision,
        vectors={"bias": operands["bias"]} if "bias" in operands else {},
        epilogue=functools.partial(_epilogue, layer.activation),
        results=stage.dtypes,
        transcendentals=int(layer.activation not in (None, "relu", "squared_relu")),
    )
    return {name: result.reshape(*rows, n) for name, result in multiply(product).items()}


def _forward_around_xla(run: RunSweep, stage: LinearForward, operands: Arrays) -> Arrays:
    product = xla.forward_product(stage.layer, operands["x"], operands["w"])
    shape = (1, *matrix(product.shape))
    inputs = {"product": product.reshape(shape)}
    if "bias" in operands:
        inputs["bias"] = operands["bias"].reshape(1, 1, shape[-1])
    sweep = Sweep(
        name="linear_forward_epilogue",
        shape=shape,
        operands=inputs,
        formula=lambda tiles: _epilogue(stage.layer.activation, **tiles),
        results=stage.dtypes,
    )
    return {name: result.reshape(product.shape) for name, result in run(sweep).items()}


def _backward(run: RunSweep, stage: LinearBackward, operands: Arrays) -> Arrays:
    """One pass gives dz in the compute dtype, and dbias from its unrounded terms."""
    layer, dout = stage.layer, operands["dout"]
    if why_no_epilogue(stage, operands):
        return stage.products(dout, operands)

    def formula(tiles: Arrays) -> Arrays:
        dz = tiles["dout"]
        if layer.activation:
            dz = dz * slope_from(layer.activation, tiles)
        return {"dz": dz, "dbias": dz}

    shape = (1, *matrix(dout.shape))
    sweep = Sweep(
        name="linear_backward_epilogue",
        shape=shape,
        operands={name: operands[name].reshape(shape) for name in ("dout", *SAVED) if name in operands},
        formula=formula,
        results={"dz": layer.compute_dtype} if layer.activation and stage.results != ("dbias",) else {},
        sums={"dbias": (ROWS,)} if "dbias" in stage.results else {},
    )
    swept = run(sweep)
    results = stage.products(swept.get("dz", dout).reshape(dout.shape), operands)
    if "dbias" in swept:
        results["dbias"] = xla.plus(swept["dbias"][0, 0], operands.get("bias_sum")).astype(
            stage.dtypes["dbias"]
        )
    return results


def _why_forward_is_slower(stage: LinearForward, operands: Avals) -> str | None:
    return None if stage.layer.activation else "without an activation, XLA's matmul needs no second pass"


KERNELS = {
    LinearForward: (
        Multiplied(_forward, _why_forward_is_slower),
        Swept(_forward_around_xla, _why_forward_is_slower),
    ),
    LinearBackward: (Swept(_backward, why_no_epilogue),),
}
