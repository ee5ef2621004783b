"""Products in plain JAX that round their operands, but neither their sums nor their derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops.base import compat
from jaxops.base.dtypes import FLOAT32, working_dtype
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.levels import multiplied, to_levels
from jaxops.recipe import Formats

ContractedAxes = tuple[Sequence[int], Sequence[int]]


def _in_8_bits(
    layer: Layer, formats: Formats, axes: ContractedAxes, a: Array, b: Array, dtype: np.dtype
) -> Array:
    operands = list(zip(formats, axes, (a, b), strict=True))
    left, right = (to_levels(form, layer.compute_dtype, tuple(summed), x) for form, summed, x in operands)
    shape = [size for _, summed, x in operands for axis, size in enumerate(x.shape) if axis not in summed]
    return multiplied(left, right, dtype).reshape(shape)


def contract(layer: Layer, axes: ContractedAxes, a: Array, b: Array, formats: Formats | None = None) -> Array:
    """The unrounded product of `a` and `b`, each first rounded to the compute dtype, and to its format."""
    return _contract(layer, axes, formats, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _contract(layer: Layer, axes: ContractedAxes, formats: Formats | None, a: Array, b: Array) -> Array:
    compute = layer.compute_dtype
    if formats:
        return _in_8_bits(layer, formats, axes, a, b, FLOAT32).astype(working_dtype(compute))
    a, b = a.astype(compute), b.astype(compute)
    return compat.contract(
        a, b, axes, precision=layer.precision, preferred_element_type=working_dtype(compute)
    )


def _contract_jvp(
    layer: Layer,
    axes: ContractedAxes,
    formats: Formats | None,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    # Autodiff would round tangents and gradients to the compute dtype along with the operands.
    working = working_dtype(layer.compute_dtype)
    precision = layer.precision if layer.compute_dtype == working else lax.Precision.HIGHEST
    dot = functools.partial(lax.dot_general, dimension_numbers=(axes, ((), ())), precision=precision)
    a, b = (rounded_to(operand, layer.compute_dtype) for operand in primals)
    da, db = tangents
    terms = [] if isinstance(da, SymbolicZero) else [dot(da.astype(working), b)]
    terms += [] if isinstance(db, SymbolicZero) else [dot(a, db.astype(working))]
    return _contract(layer, axes, formats, *primals), functools.reduce(lax.add, terms)


_contract.defjvp(_contract_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded_to(x: Array, dtype: np.dtype) -> Array:
    """The values that `dtype` would store, in the working dtype. Derivatives are not rounded."""
    return x.astype(dtype).astype(working_dtype(dtype))


rounded_to.defjvp(lambda dtype, xs, dxs: (rounded_to(xs[0], dtype), dxs[0].astype(working_dtype(dtype))))


def stored_product(
    layer: Layer, axes: ContractedAxes, a: Array, b: Array, formats: Formats | None = None
) -> Array:
    """`contract`, rounded to the compute dtype as it is written. A cast would be another pass over memory."""
    if formats:
        return _in_8_bits(layer, formats, axes, a, b, layer.compute_dtype)
    a, b = a.astype(layer.compute_dtype), b.astype(layer.compute_dtype)
    return lax.dot_general(a, b, (axes, ((), ())), layer.precision, layer.compute_dtype)


def plus(total: Array, term: Array | None) -> Array:
    """Adds along the trailing axes, without rounding."""
    if term is None:
        return total
    working = working_dtype(total.dtype, term.dtype)
    return total.astype(working) + lax.expand_dims(term.astype(working), range(total.ndim - term.ndim))


def forward_product(layer: Layer, x: Array, w: Array, multiply: Any = contract) -> Array:
    axes = (0 if layer.transpose_x else x.ndim - 1,), (int(layer.transpose_w),)
    return multiply(layer, axes, x, w, layer.formats("forward"))
