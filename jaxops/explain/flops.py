"""Counts an equation's arithmetic. XLA's `cost_analysis` can't see inside our kernels."""

import math

import jax.numpy as jnp

from jaxops.amp import lists
from jaxops.amp.requests import contracted_size
from jaxops.dispatch.kernel_call import kernel_p, reference_jaxpr
from jaxops.ir.calls import trips
from jaxops.ir.jaxprs import Equation
from jaxops.ir.walk import fold

_ARITHMETIC = lists.ELEMENTWISE | lists.SUMS | lists.REDUCTIONS


def _with_inner(eqn: Equation, inner: list[int]) -> int:
    """A kernel's reference may have a branch for each platform, of which one runs."""
    return max(inner) * trips(eqn) if inner else flops_of(eqn)


def flops_of(eqn: Equation) -> int:
    """Two for each multiply-add of a product, and one for each element of any other step on floats."""
    if eqn.primitive is kernel_p:
        with eqn.ctx.manager:  # Inside shard_map, that has its mesh.
            reference = reference_jaxpr(eqn.params["call"], *(var.aval for var in eqn.invars))
            return fold(reference, _with_inner, lambda counts: sum(counts))
    name = eqn.primitive.name
    if not all(isinstance(size, int) for var in eqn.invars for size in getattr(var.aval, "shape", ())):
        return 0  # A symbolic size counts for nothing.
    if name in lists.PRODUCTS:
        numbers, out = eqn.params.get("ragged_dot_dimension_numbers"), eqn.outvars[0].aval
        # Where groups lie along the summed axis, each of their results sums only its own part.
        is_shared = numbers and numbers.lhs_ragged_dimensions[0] in numbers.dot_dimension_numbers[0][0]
        return int(2 * contracted_size(eqn) * (math.prod(out.shape[1:]) if is_shared else out.size))
    if name in _ARITHMETIC and any(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in eqn.invars):
        sizes = [var.aval.size for var in (*eqn.invars, *eqn.outvars)]
        return max(size for size in sizes if isinstance(size, int))
    return 0
