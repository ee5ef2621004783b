"""Tells JAX's own `custom_jvp` functions, such as `jax.nn.relu`, from users' that look like them.

A wrapper inherits the name and the source line of what it wraps, so both the function and its rule are
compared step by step with those of the installed JAX.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, SourceAxes
from jaxops.ir.walk import walk

Unary = Callable[[Array], Array]
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_KEEP_CONSTANTS = ("convert_element_type", "reshard", *_VIEWS)
_AXES_AND_PLACES = ("axes", "sharding", "out_sharding")


class _Varied(NamedTuple):
    digest: str  # Of the steps that lead to it, apart from views, which `vmap` puts anywhere.
    labels: SourceAxes = ()


Digest = _Varied | float  # A scalar constant, however it is broadcast.


class _Steps(NamedTuple):
    """The `results` hold for arrays of any rank."""

    results: tuple[str | float, ...]
    layouts: frozenset[SourceAxes]  # Of the results.
    reduced: frozenset[frozenset[int | None]]


def _of(*parts: Any, labels: SourceAxes = ()) -> _Varied:
    return _Varied(hashlib.sha256(repr(parts).encode()).hexdigest(), labels)


def _digest(term: Digest) -> str | float:
    return term.digest if isinstance(term, _Varied) else term


def _viewed(eqn: Equation, labels: SourceAxes) -> SourceAxes | None:
    name, params, old, new = (
        eqn.primitive.name,
        eqn.params,
        eqn.invars[0].aval.shape,
        eqn.outvars[0].aval.shape,
    )
    if len(labels) != len(old):
        return None
    if name == "transpose":
        return tuple(labels[axis] for axis in params["permutation"])
    if name == "broadcast_in_dim":
        return tuple(map(dict(zip(params["broadcast_dimensions"], labels, strict=True)).get, range(len(new))))
    is_reordered = name == "reshape" and params["dimensions"] is not None
    if is_reordered or [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    rest = (label for label, size in zip(labels, old, strict=True) if size != 1)
    return tuple(None if size == 1 else next(rest) for size in new)


def _joined(layouts: Sequence[SourceAxes]) -> SourceAxes | None:
    """Of an elementwise step. None if it lays one axis along another."""
    columns = [set(column) - {None} for column in itertools.zip_longest(*layouts)]
    is_aligned = all(len(column) < 2 for column in columns) and sum(map(len, columns)) == len(
        set().union(*columns)
    )
    return tuple(next(iter(column), None) for column in columns) if is_aligned else None


def _of_literal(value: Any) -> Digest:
    return _of("an array") if np.ndim(value) or np.iscomplexobj(value) else float(value)


def _steps(jaxpr: Any) -> _Steps:
    reduced: set[frozenset[int | None]] = set()

    def terms(jaxpr: Any, inputs: Sequence[Digest]) -> list[Digest]:
        return jaxprs.evaluate(jaxpr, inputs, step, _of_literal, lambda const: _of("an array"))

    def step(eqn: Equation, inputs: list[Any]) -> Sequence[Digest]:
        name = eqn.primitive.name
        if is_call(eqn, Call.FUNCTION):
            results = terms(body_of(eqn), inputs)
            if is_call(eqn, Call.JIT):
                return results
            return [_of(name, _digest(each), labels=getattr(each, "labels", ())) for each in results]
        if name == "pvary" or (name in _KEEP_CONSTANTS and isinstance(inputs[0], float)):
            return inputs[:1]
        if name in _VIEWS and (labels := _viewed(eqn, inputs[0].labels)) is not None:
            return [inputs[0]._replace(labels=labels)]
        if (labels := _joined([each.labels for each in inputs if isinstance(each, _Varied)])) is None:
            return [_of("misaligned")] * len(eqn.outvars)
        if "axes" in eqn.params:
            reduced.add(frozenset(label for axis, label in enumerate(labels) if axis in eqn.params["axes"]))
            labels = tuple(label for axis, label in enumerate(labels) if axis not in eqn.params["axes"])
        params = [item for item in eqn.params.items() if item[0] not in _AXES_AND_PLACES]
        return [
            _of(name, params, list(map(_digest, inputs)), index, labels=labels)
            for index in range(len(eqn.outvars))
        ]

    def argument(index: int, aval: Any) -> Digest:
        return _of(
            "input", index, labels=tuple(None if size == 1 else axis for axis, size in enumerate(aval.shape))
        )

    results = terms(jaxpr, [argument(*each) for each in enumerate(jaxpr.in_avals)])
    layouts = frozenset(each.labels for each in results if isinstance(each, _Varied))
    return _Steps(tuple(map(_digest, results)), layouts, frozenset(reduced))


def _rule(call: Equation) -> _Steps:
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        return jax.jvp(lambda *arrays: jaxprs.bind(call, arrays), primals, tangents)

    avals = body_of(call).in_avals
    with call.ctx.manager:
        return _steps(jax.make_jaxpr(jvp)(avals, avals))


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
    dtypes = [var.aval.dtype for var in call.invars]
    if not dtypes or not all(jax.dtypes.issubdtype(dtype, np.floating) for dtype in dtypes):
        return None
    body = _steps(body_of(call))
    for function in functions:
        if (expected := _own(function, dtypes[0]).get(body.results)) is not None:
            try:
                rule = _rule(call)
            except Exception:  # A user's rule may refuse to be traced. JAX's never does.
                return None
            has_its_axes = (
                rule.layouts == body.layouts and rule.reduced <= body.reduced and len(body.reduced) < 2
            )
            return function if rule.results == expected and has_its_axes else None
    return None
