"""A jaxpr with its nested calls laid open, so that a pattern can cross their boundaries."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jax.extend import core

from jaxops.ir.calls import Call, body_of, is_call, is_plain_jit
from jaxops.ir.custom_rules import Unary, own_function
from jaxops.ir.jaxprs import Equation, Program, Var, inlined, opened
from jaxops.ir.peeling import with_last_product_outside

# These keep the work in proportion to the program, since each jitted function is also matched on its own.
# A function that isn't short is looked into only if it is a jit, not too deep, that one place calls.
_LONGEST_SHORT_CALL = 64
_DEEPEST_LONG_CALL = 8


@dataclasses.dataclass(frozen=True, eq=False)
class NestedCall:
    """A `jit`, a `custom_jvp` of JAX's, or a peeled call. Its steps make the same variables as it does."""

    eqn: Equation
    steps: list[Equation]
    function: Unary | None  # Whose rule it has, if any.


def _makes_its_results(body: Any) -> bool:
    made = {var for eqn in body.eqns for var in eqn.outvars}
    results = [var for var in body.outvars if not isinstance(var, core.Literal)]
    return len(made.intersection(results)) == len(body.outvars)


class Nesting:
    """`is_opaque` says which jaxprs stay shut. `peeled` has jaxprs, each with the place of a result whose
    last product is to be shown outside its call.
    """

    def __init__(
        self,
        jaxpr: Any,
        functions: Collection[Unary],
        is_opaque: Callable[[Any], bool],
        peeled: Collection[tuple[Any, int]] = (),
    ) -> None:
        self.steps: list[Equation] = list(opened(jaxpr).eqns)
        self.calls: dict[Equation, NestedCall] = {}
        self.consts: dict[Var, Any] = {}  # Those of the calls' own jaxprs.
        self._functions, self._is_opaque, self._peeled = functions, is_opaque, dict(peeled)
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
        if self._peeled and is_call(eqn, Call.JIT | Call.CHECKPOINT) and body_of(eqn) in self._peeled:
            if peeled := with_last_product_outside(eqn, self._peeled[body_of(eqn)]):
                self._open(eqn, peeled, None, depth)
            return
        if not is_call(eqn, Call.FUNCTION) or isinstance(body_of(eqn), Program):
            return
        closed, function, is_jit = body_of(eqn), None, is_call(eqn, Call.JIT)
        body = opened(closed)
        if self._measure(body) > _LONGEST_SHORT_CALL and not (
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
            if not is_plain_jit(eqn):
                return
        elif (function := self._own_function(eqn)) is None:
            return
        self._open(eqn, closed, function, depth)

    def _open(self, eqn: Equation, closed: Any, function: Unary | None, depth: int) -> None:
        steps, consts = inlined(eqn, closed)
        self.consts |= consts
        call = self.calls[eqn] = NestedCall(eqn, steps, function)
        for step in call.steps:
            self._parents[step] = call
            self._look_into(step, depth + 1)

    def _own_function(self, call: Equation) -> Unary | None:
        """Tracing a rule is slow, and the copies of one equation share their parameters."""
        if id(call.params) not in self._rules:
            self._rules[id(call.params)] = own_function(call, self._functions)
        return self._rules[id(call.params)]
