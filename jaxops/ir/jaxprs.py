"""Reading a jaxpr, and evaluating it with a say in each equation."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32

T = TypeVar("T")
Equation = Any  # A JaxprEqn. Its variables are annotated with an abstract type that has no dtype.
Var = Any  # Or a Literal.


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """As much of a closed jaxpr as `evaluate` reads."""

    constvars: Sequence[Var]
    consts: Sequence[Any]
    invars: Sequence[Var]
    eqns: Sequence[Equation]
    outvars: Sequence[Var]
    debug_info: Any = None

    @classmethod
    def of(
        cls, jaxpr: Any, equations: Sequence[Equation] | None = None, consts: Mapping[Var, Any] | None = None
    ) -> "Program":
        """The jaxpr, perhaps with other equations and more constants."""
        body, consts = opened(jaxpr), consts or {}
        return cls(
            constvars=[*body.constvars, *consts],
            consts=[*getattr(jaxpr, "consts", ()), *consts.values()],
            invars=body.invars,
            eqns=body.eqns if equations is None else equations,
            outvars=body.outvars,
            debug_info=body.debug_info,
        )


def is_castable(aval: Any) -> bool:
    """Whether it is an array of the floats that autocast handles."""
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype in (FLOAT16, BFLOAT16, FLOAT32)


def opened(jaxpr: Any) -> Any:
    """The jaxpr, whether or not it is closed over constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def with_equations(jaxpr: Any, equations: list[Equation], always: bool = False) -> Any:
    """A copy of an open or closed jaxpr. If the equations are its own, the same jaxpr, unless `always`."""
    body = opened(jaxpr)
    if not always and all(new is old for new, old in zip(equations, body.eqns, strict=True)):
        return jaxpr
    copy = body.replace(eqns=equations)
    return copy if body is jaxpr else jaxpr.replace(jaxpr=copy)


def with_bodies(eqn: Equation, change: Callable[[Any], Any]) -> Equation:
    """With each jaxpr in its parameters changed. If none is, the same equation."""

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            items = tuple(map(changed, param))
            return param if all(new is old for new, old in zip(items, param, strict=True)) else items
        return change(param) if isinstance(param, Jaxpr | ClosedJaxpr) else param

    params = {name: changed(param) for name, param in eqn.params.items()}
    return eqn if all(params[name] is eqn.params[name] for name in params) else eqn.replace(params=params)


def in_scope(eqn: Equation, *names: str) -> Equation:
    """As if it had been traced inside these named scopes too."""
    stack = eqn.source_info.name_stack
    for name in names:
        stack = stack.extend(name)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))


def called_from(eqn: Equation, call: Equation) -> Equation:
    """With the call's traceback after its own, which ends where its tracing began."""
    own, callers = eqn.source_info.traceback, call.source_info.traceback
    return eqn.replace(
        source_info=eqn.source_info.replace(traceback=own + callers if own and callers else callers)
    )


def inlined(call: Equation, closed: Any) -> tuple[list[Equation], dict[Var, Any]]:
    """A jaxpr's equations from the call's operands to its results, and their constants.

    The other variables are new, since calls share their jaxprs.
    """
    body = opened(closed)
    renamed = dict(zip([*body.invars, *body.outvars], [*call.invars, *call.outvars], strict=True))

    def rename(var: Var) -> Var:
        if isinstance(var, Literal):
            return var
        if var not in renamed:
            renamed[var] = core.Var(var.aval)
        return renamed[var]

    names = call.source_info.name_stack
    steps = [
        eqn.replace(
            invars=list(map(rename, eqn.invars)),
            outvars=list(map(rename, eqn.outvars)),
            source_info=eqn.source_info.replace(name_stack=names + eqn.source_info.name_stack),
        )
        for eqn in body.eqns
    ]
    return steps, dict(zip(map(rename, body.constvars), getattr(closed, "consts", ()), strict=True))


def element_count(var: Var) -> int:
    """A symbolic size counts as 2."""
    return math.prod(size if isinstance(size, int) else 2 for size in getattr(var.aval, "shape", ()))


def variables(atoms: Iterable[Var]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_equations(equations: Sequence[JaxprEqn], outputs: Iterable[Var]) -> list[JaxprEqn]:
    """Those that the outputs need, or that have effects."""
    needed, live = set(variables(outputs)), []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append(eqn)
            needed.update(variables(eqn.invars))
    return live[::-1]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Runs an equation on new operands, with some of its parameters changed."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Sequence[T]],
    from_literal: Callable[[Any], T] = lambda value: value,
    from_const: Callable[[Any], T] = lambda value: value,
    keeps_mesh: bool = True,
) -> list[T]:
    """Takes an open or closed jaxpr. Names, source lines and the mesh carry over to what `step` emits."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), opened(jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(from_const, consts), *inputs], strict=True))
    last_use = {var: eqn for eqn in jaxpr.eqns for var in variables(eqn.invars)}
    outputs = set(variables(jaxpr.outvars))

    def read(var: Any) -> T:
        return from_literal(var.val) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        context = eqn.ctx.manager if keeps_mesh else contextlib.nullcontext()
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), context:
            known.update(zip(eqn.outvars, step(eqn, [read(var) for var in eqn.invars]), strict=True))
        # Outside jit these are real arrays.
        for var in eqn.invars:
            if not isinstance(var, Literal) and last_use[var] is eqn and var not in outputs:
                known.pop(var, None)
    return [read(var) for var in jaxpr.outvars]
