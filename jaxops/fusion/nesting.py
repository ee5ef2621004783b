"""A jaxpr with its nested calls laid open, so that a pattern can cross their boundaries."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxops.fusion.custom_rules import Unary, own_function
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, Var, opened

# These keep the work in proportion to the program, since each jitted function is also matched on its own.
# A function that isn't short is looked into only if it is a jit, not too deep, that one place calls.
_LONGEST_SHORT_CALL = 64
_DEEPEST_LONG_CALL = 8


@dataclasses.dataclass(frozen=True, eq=False)
class NestedCall:
    """A `jit`, or a `custom_jvp` of JAX's. Its steps make the same variables as it does."""

    eqn: Equation
    steps: list[Equation]
    function: Unary | None  # Whose rule it has, if any.


def _is_plain_jit(eqn: Equation) -> bool:
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any(layout is not None for layout in layouts)
        or params["compiler_options_kvs"]
    )


def _makes_its_results(body: Any) -> bool:
    made = {var for eqn in body.eqns for var in eqn.outvars}
    results = [var for var in body.outvars if not isinstance(var, core.Literal)]
    return len(made.intersection(results)) == len(body.outvars)


class Nesting:
    def __init__(self, jaxpr: Any, functions: Collection[Unary], is_opaque: Callable[[Any], bool]) -> None:
        self.steps: list[Equation] = list(opened(jaxpr).eqns)
        self.calls: dict[Equation, NestedCall] = {}
        self.consts: dict[Var, Any] = {}  # Those of the calls' own jaxprs.
        self._functions, self._is_opaque = functions, is_opaque
        self._parents: dict[Equation, NestedCall] = {}
        self._rules: dict[int, Unary | None] = {}
        self._lengths: dict[Any, int] = {}
        self._callers: collections.Counter[Any] = collections.Counter()
        self._measure(opened(jaxpr))
        for eqn in self.steps:
            self._look_into(eqn, depth=1)

    def enclosing(self, eqn: Equation) -> list[NestedCall]:
        """Outermost first."""
        calls = []
        while call := self._parents.get(eqn):
            calls.append(call)
            eqn = call.eqn
        return calls[::-1]

    def equations(
        self, is_open: Callable[[NestedCall], bool], steps: list[Equation] | None = None
    ) -> Iterator[Equation]:
        for eqn in self.steps if steps is None else steps:
            if (call := self.calls.get(eqn)) and is_open(call):
                yield from self.equations(is_open, call.steps)
            else:
                yield eqn

    def _measure(self, jaxpr: Any) -> int:
        if jaxpr not in self._lengths:
            bodies = [opened(body_of(eqn)) for eqn in jaxpr.eqns if is_call(eqn, Call.FUNCTION)]
            self._callers.update(bodies)
            self._lengths[jaxpr] = len(jaxpr.eqns) + sum(map(self._measure, bodies))
        return self._lengths[jaxpr]

    def _look_into(self, eqn: Equation, depth: int) -> None:
        if not is_call(eqn, Call.FUNCTION):
            return
        closed, function, is_jit = body_of(eqn), None, is_call(eqn, Call.JIT)
        body = opened(closed)
        if self._lengths[body] > _LONGEST_SHORT_CALL and not (
            is_jit and self._callers[body] == 1 and depth <= _DEEPEST_LONG_CALL
        ):
            return
        if (
            not _makes_its_results(body)
            or any(step.ctx != eqn.ctx for step in body.eqns)
            or self._is_opaque(body)
        ):
            return
        if is_jit:
            if not _is_plain_jit(eqn):
                return
        elif (function := self._own_function(eqn)) is None:
            return
        call = self.calls[eqn] = NestedCall(eqn, self._copied(eqn, closed), function)
        for step in call.steps:
            self._parents[step] = call
            self._look_into(step, depth + 1)

    def _own_function(self, call: Equation) -> Unary | None:
        """Tracing a rule is slow, and the copies of one equation share their parameters."""
        if id(call.params) not in self._rules:
            self._rules[id(call.params)] = own_function(call, self._functions)
        return self._rules[id(call.params)]

    def _copied(self, call: Equation, closed: Any) -> list[Equation]:
        """The body's equations on variables of their own, since calls share their jaxprs."""
        body = opened(closed)
        renamed = dict(zip([*body.invars, *body.outvars], [*call.invars, *call.outvars], strict=True))

        def rename(var: Var) -> Var:
            if isinstance(var, core.Literal):
                return var
            if var not in renamed:
                renamed[var] = core.Var(var.aval)
            return renamed[var]

        self.consts.update(zip(map(rename, body.constvars), closed.consts, strict=True))
        return [
            eqn.replace(
                invars=list(map(rename, eqn.invars)),
                outvars=list(map(rename, eqn.outvars)),
                source_info=eqn.source_info.replace(
                    name_stack=call.source_info.name_stack + eqn.source_info.name_stack
                ),
            )
            for eqn in body.eqns
        ]
