"""The epilogues of `linear`, as sweeps around XLA's products."""

import math

from jax import Array

from jaxops.activations import ACTIVATIONS
from jaxops.kernels.linear_stages import Layer, LinearBackward, LinearForward, matrix_sizes, why_no_epilogue
from jaxops.kernels.pallas.backend import Run
from jaxops.kernels.pallas.sweep import ROWS, Sweep, matrix
from jaxops.kernels.stage import Arrays, Avals
from jaxops.kernels.xla import linear as xla


def epilogue(activation: str | None, product: Array, bias: Array | None = None) -> Arrays:
    z = product if bias is None else product + bias
    return {"out": ACTIVATIONS[activation](z).value if activation else z, "preactivation": z}


def sizes(layer: Layer, operands: Avals) -> tuple[int, int, int]:
    rows, k, n = matrix_sizes(layer, operands)
    return math.prod(rows), k, n


def as_matrices(stage: LinearForward, operands: Arrays) -> tuple[Array, Array, tuple[int, ...]]:
    """x and w in the compute dtype, transposed as they are stored, and the shape of the result."""
    layer, (rows, k, n) = stage.layer, matrix_sizes(stage.layer, operands)
    m = math.prod(rows)
    x, w = (operands[name].astype(layer.compute_dtype) for name in ("x", "w"))
    return x.reshape((k, m) if layer.transpose_x else (m, k)), w, (*rows, n)


def forward(run: Run, stage: LinearForward, operands: Arrays) -> Arrays:
    product = xla.forward_product(stage.layer, operands["x"], operands["w"])
    shape = (1, *matrix(product.shape))
    inputs = {"product": product.reshape(shape)}
    if "bias" in operands:
        inputs["bias"] = operands["bias"].reshape(1, 1, shape[-1])
    sweep = Sweep(
        name="linear_forward_epilogue",
        shape=shape,
        operands=inputs,
        formula=lambda tiles: epilogue(stage.layer.activation, **tiles),
        results=stage.dtypes,
    )
    return {name: result.reshape(product.shape) for name, result in run(sweep).items()}


def backward(run: Run, stage: LinearBackward, operands: Arrays) -> Arrays:
    """One pass gives dz in the compute dtype, and dbias from its unrounded terms."""
    layer, dout = stage.layer, operands["dout"]
    if why_no_epilogue(stage, operands):
        return xla.backward_products(stage, dout, operands)

    def formula(tiles: Arrays) -> Arrays:
        dz = tiles["dout"]
        if layer.activation:
            dz = dz * ACTIVATIONS[layer.activation](tiles["preactivation"]).slope
        return {"dz": dz, "dbias": dz}

    shape = (1, *matrix(dout.shape))
    sweep = Sweep(
        name="linear_backward_epilogue",
        shape=shape,
        operands={
            name: operands[name].reshape(shape) for name in ("dout", "preactivation") if name in operands
        },
        formula=formula,
        results={"dz": layer.compute_dtype} if layer.activation and stage.results != ("dbias",) else {},
        sums={"dbias": (ROWS,)} if "dbias" in stage.results else {},
    )
    swept = run(sweep)
    results = xla.backward_products(stage, swept.get("dz", dout).reshape(dout.shape), operands)
    if "dbias" in swept:
        results["dbias"] = xla.plus(swept["dbias"][0, 0], operands.get("bias_sum")).astype(
            stage.dtypes["dbias"]
        )
    return results


def why_forward_is_slower(stage: LinearForward, operands: Avals) -> str:
    return "the Pallas product has not been timed against XLA's"
