"""Who makes and who uses each variable of a jaxpr, across its nested calls. Patterns read this."""

import collections
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops.fusion.custom_rules import Unary
from jaxops.fusion.nesting import NestedCall, Nesting
from jaxops.ir.jaxprs import Equation, Var, is_castable, live_equations, opened, variables

T = TypeVar("T")
# Running one of these twice on an array gives the same array twice.
_REPEATABLE = ("convert_element_type", "pvary", "reshape", "transpose")


def fits_our_ops(*variables: Var) -> bool:
    """They take floats of 16 or 32 bits, unless those are still to be summed across devices."""

    def is_summed(aval: Any) -> bool:
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        return not (spec.unreduced or spec.reduced or manual.unreduced or manual.reduced)

    return all(is_castable(var.aval) and is_summed(var.aval) for var in variables)


class Graph:
    """Holds the live equations, with those inside `jit` and inside JAX's `functions` in place of the calls.

    `why_kept` says why an equation may not become part of a fused op, and `is_opaque` which jaxprs stay shut.
    """

    def __init__(
        self,
        jaxpr: Any,
        functions: Collection[Unary],
        why_kept: Callable[[Equation], str | None] = lambda eqn: None,
        is_opaque: Callable[[Any], bool] = lambda jaxpr: False,
    ) -> None:
        self.nesting, self.why_kept = Nesting(jaxpr, functions, is_opaque), why_kept
        self.equations = live_equations(
            list(self.nesting.equations(lambda call: True)), opened(jaxpr).outvars
        )
        self.results = list(opened(jaxpr).outvars)
        self.outputs = set(variables(self.results))
        self.consts = dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))
        self.consts |= self.nesting.consts
        self._makers = {var: eqn for eqn in self.equations for var in eqn.outvars}
        self._users: dict[Var, list[Equation]] = collections.defaultdict(list)
        for eqn in self.equations:
            for var in variables(eqn.invars):
                self._users[var].append(eqn)
        self._analyses: dict[Any, Any] = {}

    def analysis(self, analyse: Callable[["Graph"], T]) -> T:
        """`analyse(self)`, computed once for all the patterns that ask."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        return self._analyses[analyse]

    @property
    def used(self) -> list[Var]:
        return list(self._users)

    def maker(self, var: Var, *primitives: str) -> Equation | None:
        """The equation that makes `var`, if it is one of the `primitives`, or none is given."""
        eqn = None if isinstance(var, Literal) else self._makers.get(var)
        return None if eqn is None or (primitives and eqn.primitive.name not in primitives) else eqn

    def users(self, var: Var, *primitives: str) -> list[Equation]:
        """An equation that takes `var` twice is listed twice."""
        users = self._users.get(var, [])
        return [eqn for eqn in users if eqn.primitive.name in primitives] if primitives else users

    def rule_around(self, eqn: Equation) -> NestedCall | None:
        """The call whose custom rule gives the derivative, in place of the equation's own."""
        return next((call for call in self.nesting.enclosing(eqn) if call.function), None)

    def skippable(self, var: Var, *primitives: str) -> Equation | None:
        """Like `maker`, for a step on the way to an operand, which stays in the program if others use it."""
        eqn = self.maker(var, *primitives)
        return None if eqn is None or self.why_kept(eqn) or self.rule_around(eqn) else eqn

    def unvaried(self, var: Var) -> Var:
        """Our ops do `shard_map`'s `pvary` themselves, so that its transpose sums in float32."""
        while eqn := self.skippable(var, "pvary"):
            var = eqn.invars[0]
        return var

    def unwidened(self, var: Var) -> Var:
        """Before any casts that keep every value. One that rounds is part of the program's meaning."""
        while eqn := self.skippable(var := self.unvaried(var), "convert_element_type"):
            (source,) = eqn.invars
            is_exact = fits_our_ops(source, var) and var.aval.dtype in (source.aval.dtype, jnp.float32)
            if not is_exact or eqn.params["sharding"] is not None:
                break
            var = source
        return var

    def are_same(self, a: Var, b: Var) -> bool:
        """Layers that share an input may each cast or reshape it."""
        while a is not b:
            first, second = (self.skippable(var, *_REPEATABLE) for var in (a, b))
            if not (
                first and second and (first.primitive, first.params) == (second.primitive, second.params)
            ):
                return False
            a, b = first.invars[0], second.invars[0]
        return True

    def step_after(self, is_source: Callable[[Var], Any], var: Var, reach: int = 2) -> Equation | None:
        """For near misses: the step that takes such a source and, within `reach` steps, leads to `var`."""
        if not reach or (eqn := self.maker(var)) is None:
            return None
        inputs = [
            each for each in variables(eqn.invars[:3]) if getattr(each.aval, "size", None) == var.aval.size
        ]
        if eqn.primitive.name == "dot_general" or not inputs:
            return None
        if any(map(is_source, inputs)):
            return eqn
        return next(filter(None, (self.step_after(is_source, each, reach - 1) for each in inputs)), None)
