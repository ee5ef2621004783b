"""Evaluating a jaxpr, with a say in each equation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

T = TypeVar("T")
Equation = Any  # A JaxprEqn. Its variables are annotated with an abstract type that has no dtype.


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Runs an equation on new operands, with some of its parameters changed."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def listed_name(eqn: JaxprEqn) -> str:
    """What autocast's lists call the equation."""
    name = eqn.primitive.name
    if name == "mul" and eqn.invars[0] is eqn.invars[1]:
        return "square"
    if name == "div" and isinstance(eqn.invars[0], Literal):
        return "reciprocal"
    return name


def evaluate(
    jaxpr: Any,
    inputs: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Sequence[T]],
    from_literal: Callable[[Any], T] = lambda value: value,
    from_const: Callable[[Any], T] = lambda value: value,
    equations: Callable[[Any], Sequence[JaxprEqn]] = lambda jaxpr: jaxpr.eqns,
) -> list[T]:
    """Takes an open or closed jaxpr. Names, source lines and the mesh carry over to what `step` emits."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(from_const, consts), *inputs], strict=True))
    eqns = equations(jaxpr)
    last_use = {var: eqn for eqn in eqns for var in eqn.invars if not isinstance(var, Literal)}
    outputs = {var for var in jaxpr.outvars if not isinstance(var, Literal)}

    def read(var: Any) -> T:
        return from_literal(var.val) if isinstance(var, Literal) else known[var]

    for eqn in eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            known.update(zip(eqn.outvars, step(eqn, [read(var) for var in eqn.invars]), strict=True))
        # Outside jit these are real arrays.
        for var in eqn.invars:
            if not isinstance(var, Literal) and last_use[var] is eqn and var not in outputs:
                known.pop(var, None)
    return [read(var) for var in jaxpr.outvars]
