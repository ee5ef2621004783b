"""Makes sure that a function's run in float64 can serve as its oracle."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jaxops import compat
from jaxops.testing.ulps import is_float


def _narrowings(jaxpr: Any) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        bodies = list(core.jaxprs_in_params(eqn.params))
        for body in bodies:
            yield from _narrowings(body)
        # Python's scalars are weak float64s, and constants of other dtypes are data like any other.
        inputs = [var.aval for var in eqn.invars if is_float(var.aval) and not var.aval.weak_type]
        if not bodies and any(aval.dtype == np.float64 for aval in inputs):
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


def _without_rules(param: Any) -> Any:
    """Rewrites the jaxprs in an equation's parameter."""
    if type(param) is tuple:
        return tuple(map(_without_rules, param))
    if isinstance(param, core.Jaxpr):
        return param.replace(eqns=[_plain_equation(eqn) for eqn in param.eqns])
    if isinstance(param, core.ClosedJaxpr):
        return param.replace(jaxpr=_without_rules(param.jaxpr))
    return param


def _plain_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    params = {name: _without_rules(param) for name, param in eqn.params.items()}
    if eqn.primitive.name != "custom_vjp_call":
        return eqn.replace(params=params)
    # A jit of the same body stands in. Tracing one gives the parameters that this version of JAX wants.
    body = params["call_jaxpr"]
    (call,) = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(body), inline=False))(*body.in_avals).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def without_custom_vjps(fn: Callable[..., Any], inputs: Sequence[Array]) -> Callable[..., Any]:
    """`fn`, differentiated through its forward code. A mistaken rule is just as mistaken in float64."""
    with compat.inspectable_calls():
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
    plain = core.jaxpr_as_fun(_without_rules(jaxpr))
    return lambda *arrays: jax.tree.unflatten(jax.tree.structure(shapes), plain(*arrays))
