"""Tells JAX's own `custom_jvp` functions, such as `jax.nn.relu`, from users' that look like them.

A wrapper inherits the name and the source line of what it wraps, so both the function and its rule are
compared step by step with those of the installed JAX.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops.ir import jaxprs
from jaxops.ir.axes import VIEWS, Axes, Axis, Layout, after, covered, joined
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.elementwise import is_real
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.walk import walk

Unary = Callable[[Array], Array]
_KEEP_CONSTANTS = ("convert_element_type", "reshard", *VIEWS)
_AXES_AND_PLACES = ("axes", "sharding", "out_sharding")
_SCALAR = Layout(())


class _Varied(NamedTuple):
    digest: str  # Of the steps that lead to it, apart from views, which `vmap` puts anywhere.
    layout: Layout = _SCALAR
    is_mask: bool = False  # A view of a boolean input, whose axes have names of their own.


Digest = _Varied | float  # A scalar constant, however it is broadcast.


class _Steps(NamedTuple):
    """The `results` hold for arrays of any rank."""

    results: tuple[str | float, ...]
    layouts: frozenset[Layout]  # Of the results.
    reduced: frozenset[frozenset[Axis]]
    masked: frozenset[frozenset[tuple[Axes, Axes]]]  # Each way in which it lays a mask along the array.


def _of(*parts: Any, layout: Layout = _SCALAR) -> _Varied:
    return _Varied(hashlib.sha256(repr(parts).encode()).hexdigest(), layout)


def _digest(term: Digest) -> str | float:
    return term.digest if isinstance(term, _Varied) else term


def _of_literal(value: Any) -> Digest:
    return float(value) if not np.ndim(value) and is_real(np.asarray(value).dtype) else _of("an array")


def _steps(jaxpr: Any) -> _Steps:
    reduced: set[frozenset[Axis]] = set()
    masked: set[frozenset[tuple[Axes, Axes]]] = set()

    def terms(jaxpr: Any, inputs: Sequence[Digest]) -> list[Digest]:
        return jaxprs.evaluate(jaxpr, inputs, step, _of_literal, lambda const: _of("an array"))

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Digest]:
        name = eqn.primitive.name
        if is_call(eqn, Call.FUNCTION):
            results = terms(body_of(eqn), inputs)
            if is_call(eqn, Call.JIT):
                return results
            return [_of(name, _digest(each), layout=getattr(each, "layout", _SCALAR)) for each in results]
        if name == "pvary" or (name in _KEEP_CONSTANTS and isinstance(inputs[0], float)):
            return inputs[:1]
        varied = [each for each in inputs if isinstance(each, _Varied)]
        if any(
            len(each.layout.dims) != var.aval.ndim
            for each, var in zip(inputs, eqn.invars, strict=True)
            if each in varied
        ):
            return [_of("misaligned")] * len(eqn.outvars)
        if name in VIEWS:
            moved = after(eqn, varied[0].layout)
            return [varied[0]._replace(layout=moved) if moved else _of("misaligned")]
        layouts = [each.layout for each in varied if not each.is_mask] or [_SCALAR]
        whole = (eqn.invars if "axes" in eqn.params else eqn.outvars)[:1]
        shape = next((getattr(var.aval, "shape", ()) for var in whole), ())
        if any(len(each.dims) not in (0, len(shape)) for each in layouts) or not (
            layout := joined(layouts, shape)
        ):
            return [_of("misaligned")] * len(eqn.outvars)
        for mask in (each.layout for each in varied if each.is_mask):
            masked.add(
                frozenset(
                    pair
                    for pair in zip(mask.dims, layout.dims, strict=False)
                    if any(a.origin for a in pair[0])
                )
            )
        if all(
            isinstance(axis, int | np.integer) and axis < len(shape)
            for axis in eqn.params.get("axes", [None])
        ):
            reduced.add(covered(layout.along(eqn.params["axes"])))
            layout = layout.without(eqn.params["axes"])
        params = [item for item in eqn.params.items() if item[0] not in _AXES_AND_PLACES]
        digests = list(map(_digest, inputs))
        return [_of(name, params, digests, index, layout=layout) for index in range(len(eqn.outvars))]

    def argument(index: int, var: Var) -> _Varied:
        is_mask = var.aval.dtype == np.bool_
        return _of("input", index, layout=Layout.of(var, is_mask))._replace(is_mask=is_mask)

    results = terms(jaxpr, [argument(*each) for each in enumerate(jaxprs.opened(jaxpr).invars)])
    layouts = frozenset(each.layout for each in results if isinstance(each, _Varied))
    return _Steps(tuple(map(_digest, results)), layouts, frozenset(reduced), frozenset(masked))


def _rule(call: Equation) -> _Steps:
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        def function(*floats: Array) -> list[Array]:
            given = iter(floats)
            return jaxprs.bind(call, [x if x.dtype == np.bool_ else next(given) for x in primals])

        return jax.jvp(function, [x for x in primals if x.dtype != np.bool_], tangents)

    avals = body_of(call).in_avals
    with call.ctx.manager:
        return _steps(jax.make_jaxpr(jvp)(avals, [aval for aval in avals if aval.dtype != np.bool_]))


def _has_rule(eqn: Equation) -> bool:
    return is_call(eqn, Call.CUSTOM_JVP)


@functools.cache
def _own(function: Unary, dtype: np.dtype) -> dict[Any, Any]:
    """From the body of each call that the function makes to its rule. Some versions of JAX make none."""
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 3), dtype))
    calls = (eqn for eqn, _ in walk(jaxpr, lambda eqn: not _has_rule(eqn)) if _has_rule(eqn))
    return {_steps(body_of(call)).results: _rule(call).results for call in calls}


def own_function(call: Equation, functions: Iterable[Unary]) -> Unary | None:
    """Which of JAX's `functions` a `custom_jvp_call` is, rule and all, if any."""
    dtypes = [var.aval.dtype for var in call.invars if var.aval.dtype != np.bool_]
    if not dtypes or not all(jax.dtypes.issubdtype(dtype, np.floating) for dtype in dtypes):
        return None
    body = _steps(body_of(call))
    for function in functions:
        if (expected := _own(function, dtypes[0]).get(body.results)) is not None:
            try:
                rule = _rule(call)
            except Exception:  # A user's rule may refuse to be traced. JAX's never does.
                return None
            pairs = (rule.reduced, body.reduced), (rule.masked, body.masked)
            has_its_axes = rule.layouts == body.layouts and all(
                own <= given and len(given) < 2 for own, given in pairs
            )
            return function if rule.results == expected and has_its_axes else None
    return None
