"""Counts an equation's arithmetic. XLA's `cost_analysis` can't see inside our kernels."""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxops.amp import lists
from jaxops.amp.requests import contracted_size
from jaxops.dispatch.kernel_call import kernel_p, reference_jaxpr
from jaxops.jaxprs import Equation

_ARITHMETIC = lists.ELEMENTWISE | lists.SUMS | lists.REDUCTIONS


def _in_jaxpr(jaxpr: Any) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        inner = [_in_jaxpr(body) for body in jaxprs_in_params(eqn.params)]
        total += max(inner) * eqn.params.get("length", 1) if inner else flops_of(eqn)
    return total


def flops_of(eqn: Equation) -> int:
    """Two for each multiply-add of a product, and one for each element of any other step on floats."""
    if eqn.primitive is kernel_p:
        with eqn.ctx.manager:  # Inside shard_map, that has its mesh.
            return _in_jaxpr(reference_jaxpr(eqn.params["call"], *(var.aval for var in eqn.invars)))
    name = eqn.primitive.name
    if not all(isinstance(size, int) for var in eqn.invars for size in getattr(var.aval, "shape", ())):
        return 0  # A symbolic size counts for nothing.
    if name in lists.PRODUCTS:
        return int(2 * contracted_size(eqn) * eqn.outvars[0].aval.size)
    if name in _ARITHMETIC and any(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in eqn.invars):
        sizes = [var.aval.size for var in (*eqn.invars, *eqn.outvars)]
        return max(size for size in sizes if isinstance(size, int))
    return 0
