"""Tells JAX's own `custom_jvp` functions, such as `jax.nn.relu`, from users' that look like them.

A wrapper inherits the name and the source line of what it wraps, so both the function and its rule are
compared step by step with those of the installed JAX.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from jaxops import jaxprs
from jaxops.jaxprs import Equation

Function = Callable[[Array], Array]
_KEEP_CONSTANTS = ("broadcast_in_dim", "convert_element_type", "reshard", "transpose")
_AXES = ("axes", "broadcast_dimensions")
_SIZES_AND_PLACES = ("shape", "sharding", "out_sharding")


class _Varied(NamedTuple):
    digest: str  # Of the steps that lead to it.
    # A transpose that is still to be applied. `vmap` puts them around elementwise steps, where they cancel.
    order: tuple[int, ...] = ()


Term = _Varied | float  # A scalar constant, however it is broadcast.


class _Steps(NamedTuple):
    results: tuple[Term, ...]
    axes: frozenset[Any]  # Kept apart from the terms, which then hold for arrays of any rank.


def _of(*parts: Any, order: tuple[int, ...] = ()) -> _Varied:
    return _Varied(hashlib.sha256(repr(parts).encode()).hexdigest(), order)


def _transposed(term: _Varied, permutation: Sequence[int]) -> _Varied:
    order = tuple(int(term.order[axis] if term.order else axis) for axis in permutation)
    return term._replace(order=() if order == tuple(sorted(order)) else order)


def _of_literal(value: Any) -> Term:
    return _of("an array") if np.ndim(value) or np.iscomplexobj(value) else float(value)


def _steps(jaxpr: Any) -> _Steps:
    axes: set[Any] = set()

    def terms(jaxpr: Any, inputs: Sequence[Term]) -> list[Term]:
        return jaxprs.evaluate(jaxpr, inputs, step, _of_literal, lambda const: _of("an array"))

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Term]:
        name = eqn.primitive.name
        if (body := jaxprs.body_of(eqn)) is not None:
            results = terms(body, inputs)
            return results if name == "jit" else [_of(name, result) for result in results]
        if name == "pvary" or (name in _KEEP_CONSTANTS and isinstance(inputs[0], float)):
            return inputs[:1]
        if name == "transpose":
            return [_transposed(inputs[0], eqn.params["permutation"])]
        named = {(key, *map(str, eqn.params[key])) for key in _AXES if key in eqn.params}
        axes.update(named)
        orders = {term.order for term in inputs if isinstance(term, _Varied)}
        order: tuple[int, ...] = ()
        if len(orders) == 1 and not named:
            inputs, order = [getattr(term, "digest", term) for term in inputs], orders.pop()
        params = [item for item in eqn.params.items() if item[0] not in _AXES + _SIZES_AND_PLACES]
        return [_of(name, params, inputs, index, order=order) for index in range(len(eqn.outvars))]

    results = terms(jaxpr, [_of("input", index) for index in range(len(jaxpr.in_avals))])
    return _Steps(tuple(results), frozenset(axes))


def _rule(call: Equation) -> _Steps:
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        return jax.jvp(lambda *arrays: jaxprs.bind(call, arrays), primals, tangents)

    avals = call.params["call_jaxpr"].in_avals
    with call.ctx.manager:
        return _steps(jax.make_jaxpr(jvp)(avals, avals))


def _calls(jaxpr: Any) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "custom_jvp_call":
            yield eqn
        else:
            yield from (call for inner in jaxprs_in_params(eqn.params) for call in _calls(inner))


@functools.cache
def _own(function: Function, dtype: np.dtype) -> dict[tuple[Term, ...], tuple[Term, ...]]:
    """From the body of each call that the function makes to its rule. Some versions of JAX make none."""
    calls = _calls(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 3), dtype)))
    return {_steps(call.params["call_jaxpr"]).results: _rule(call).results for call in calls}


def own_function(call: Equation, functions: Iterable[Function]) -> Function | None:
    """Which of JAX's `functions` a `custom_jvp_call` is, rule and all, if any."""
    dtypes = [var.aval.dtype for var in call.invars]
    if not dtypes or not all(jax.dtypes.issubdtype(dtype, np.floating) for dtype in dtypes):
        return None
    body = _steps(call.params["call_jaxpr"])
    for function in functions:
        if (expected := _own(function, dtypes[0]).get(body.results)) is not None:
            try:
                rule = _rule(call)
            except Exception:  # A user's rule may refuse to be traced. JAX's never does.
                return None
            return function if rule.results == expected and rule.axes <= body.axes else None
    return None
