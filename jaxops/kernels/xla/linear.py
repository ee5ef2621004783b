"""`linear` in plain JAX."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops import activations, compat
from jaxops.dtypes import working_dtype
from jaxops.kernels.linear_stages import Layer, LinearBackward, LinearForward
from jaxops.kernels.stage import Arrays

Axes = tuple[Sequence[int], Sequence[int]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _contract(layer: Layer, axes: Axes, a: Array, b: Array) -> Array:
    """The unrounded product of `a` and `b`, each first rounded to the compute dtype."""
    compute = layer.compute_dtype
    a, b = a.astype(compute), b.astype(compute)
    return compat.contract(
        a, b, axes, precision=layer.precision, preferred_element_type=working_dtype(compute)
    )


def _contract_jvp(
    layer: Layer, axes: Axes, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Autodiff would round tangents and gradients to the compute dtype along with the operands.
    working = working_dtype(layer.compute_dtype)
    precision = layer.precision if layer.compute_dtype == working else lax.Precision.HIGHEST
    dot = functools.partial(lax.dot_general, dimension_numbers=(axes, ((), ())), precision=precision)
    a, b = (_rounded(operand, layer.compute_dtype) for operand in primals)
    da, db = tangents
    terms = [] if isinstance(da, SymbolicZero) else [dot(da.astype(working), b)]
    terms += [] if isinstance(db, SymbolicZero) else [dot(a, db.astype(working))]
    return _contract(layer, axes, *primals), functools.reduce(lax.add, terms)


_contract.defjvp(_contract_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype).astype(working_dtype(dtype))


_rounded.defjvp(lambda dtype, xs, dxs: (_rounded(xs[0], dtype), dxs[0].astype(working_dtype(dtype))))


def plus(total: Array, term: Array | None) -> Array:
    """Adds along the trailing axes, without rounding."""
    if term is None:
        return total
    working = working_dtype(total.dtype, term.dtype)
    return total.astype(working) + lax.expand_dims(term.astype(working), range(total.ndim - term.ndim))


def forward_product(layer: Layer, x: Array, w: Array) -> Array:
    return _contract(layer, ((0 if layer.transpose_x else x.ndim - 1,), (int(layer.transpose_w),)), x, w)


def forward_epilogue(stage: LinearForward, product: Array, bias: Array | None) -> Arrays:
    z = plus(product, bias)
    activation = stage.layer.activation
    results = {"out": (activations.activate(activation, z) if activation else z).astype(stage.dtypes["out"])}
    if "preactivation" in stage.results:
        results["preactivation"] = z.astype(stage.dtypes["preactivation"])
    return results


def forward(stage: LinearForward, operands: Arrays) -> Arrays:
    product = forward_product(stage.layer, operands["x"], operands["w"])
    return forward_epilogue(stage, product, operands.get("bias"))


def backward_products(stage: LinearBackward, dz: Array, operands: Arrays) -> Arrays:
    """Whichever of dx and dw the stage asks for."""
    layer, results = stage.layer, {}

    def product(a: Array, a_axes: Sequence[int], b: Array, b_axes: Sequence[int], transposed: bool) -> Array:
        if transposed:
            return _contract(layer, (b_axes, a_axes), b, a)
        return _contract(layer, (a_axes, b_axes), a, b)

    rows = tuple(range(dz.ndim - 1))
    if "dx" in stage.results:
        dx = product(dz, (dz.ndim - 1,), operands["w"], (int(not layer.transpose_w),), layer.transpose_x)
        results["dx"] = dx.astype(stage.dtypes["dx"])
    if "dw" in stage.results:
        x_rows = tuple(axis + layer.transpose_x for axis in rows)
        dw = product(operands["x"], x_rows, dz, rows, layer.transpose_w)
        results["dw"] = plus(dw, operands.get("w_sum")).astype(stage.dtypes["dw"])
    return results


def backward(stage: LinearBackward, operands: Arrays) -> Arrays:
    dout, activation = operands["dout"], stage.layer.activation
    dz = dout.astype(working_dtype(dout.dtype, stage.layer.compute_dtype))
    if activation:
        dz = dz * activations.slope(activation, operands["preactivation"].astype(dz.dtype))
    results = backward_products(stage, dz, operands)
    if "dbias" in stage.results:
        dbias = dz.sum(tuple(range(dz.ndim - 1)))
        results["dbias"] = plus(dbias, operands.get("bias_sum")).astype(stage.dtypes["dbias"])
    return results
