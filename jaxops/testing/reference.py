"""Makes sure that a function's run in float64 can serve as its oracle."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jaxops.base import compat
from jaxops.ir.calls import Call, body_of, inner_jaxprs, is_call
from jaxops.ir.walk import Visit, rewrite, walk
from jaxops.testing.ulps import is_float


def _narrowings(jaxpr: Any) -> Iterator[str]:
    for eqn, _ in walk(jaxpr):
        # Python's scalars are weak float64s, and constants of other dtypes are data like any other.
        inputs = [var.aval for var in eqn.invars if is_float(var.aval) and not var.aval.weak_type]
        if not inner_jaxprs(eqn) and any(aval.dtype == np.float64 for aval in inputs):
            for var in eqn.outvars:
                if is_float(var.aval) and var.aval.dtype != np.float64:
                    yield f"{eqn.primitive.name} rounds to {var.aval.dtype}"


def require_float64(name: str, fn: Callable[..., Any], *inputs: Any) -> None:
    """A hard-coded dtype would put the same error on both sides of the comparison."""
    if narrowing := next(_narrowings(jax.make_jaxpr(fn)(*inputs).jaxpr), None):
        raise ValueError(
            f"{name} can't be run in float64: given float64 inputs, its {narrowing}. "
            "Pass as `reference` a function that keeps its inputs' dtype."
        )


def _without_rule(visit: Visit, eqn: core.JaxprEqn) -> core.JaxprEqn:
    if not is_call(eqn, Call.CUSTOM_VJP):
        return eqn
    # A jit of the same body stands in. Tracing one gives the parameters that this version of JAX wants.
    body = body_of(eqn)
    (call,) = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(body), inline=False))(*body.in_avals).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def without_custom_vjps(fn: Callable[..., Any], inputs: Sequence[Array]) -> Callable[..., Any]:
    """`fn`, differentiated through its forward code. A mistaken rule is just as mistaken in float64."""
    with compat.inspectable_calls():
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
    plain = core.jaxpr_as_fun(rewrite(jaxpr, _without_rule))
    return lambda *arrays: jax.tree.unflatten(jax.tree.structure(shapes), plain(*arrays))
