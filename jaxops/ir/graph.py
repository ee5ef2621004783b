"""Who makes and who uses each variable of a jaxpr, across its nested calls."""

import collections
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import Literal

from jaxops.ir.constants import Constants
from jaxops.ir.custom_rules import Unary
from jaxops.ir.jaxprs import Equation, Var, inlined, is_castable, live_equations, opened, variables
from jaxops.ir.nesting import NestedCall, Nesting
from jaxops.ir.spellings import ANNOTATIONS, passed_on, plainer_spelling

T = TypeVar("T")
# Running one of these twice on an array gives the same array twice.
_REPEATABLE = ("convert_element_type", "pvary", "reshape", "reshard", "transpose")
# This keeps the work for each reading bounded. JAX's log_softmax has a dozen steps.
_MOST_FOLLOWED = 512


class UnlikeError(Exception):
    """The steps look like a pattern, but this one means something else."""

    def __init__(self, at: Equation, why: str) -> None:
        super().__init__(why)
        self.at = at


def fits_our_ops(*variables: Var) -> bool:
    """They take floats of 16 or 32 bits, unless those are still to be summed across devices."""

    def is_summed(aval: Any) -> bool:
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        return not (spec.unreduced or spec.reduced or manual.unreduced or manual.reduced)

    return all(is_castable(var.aval) and is_summed(var.aval) for var in variables)


def why_unfit(var: Var) -> str:
    """For a variable that our ops don't take."""
    if is_castable(var.aval):
        return "one of its arrays is still to be summed across devices: reshard that first"
    return f"it computes in {var.aval.dtype.name}: cast its inputs to float32 or 16 bits"


def is_float_cast(eqn: Equation) -> bool:
    is_cast = eqn.primitive.name == "convert_element_type" and eqn.params["sharding"] is None
    return is_cast and fits_our_ops(*eqn.invars, *eqn.outvars)


def is_widening(eqn: Equation) -> bool:
    return is_float_cast(eqn) and eqn.params["new_dtype"] in (eqn.invars[0].aval.dtype, jnp.float32)


def is_rounding(eqn: Equation) -> bool:
    return is_float_cast(eqn) and not is_widening(eqn)


class Graph:
    """Holds the live equations, with those inside `jit` and inside JAX's `functions` in place of the calls.

    It leaves out the steps that pass a value on, and has others in their plainest spelling. `why_kept` says
    why an equation may not become part of a fused op. `is_opaque` and `peeled` are as in `Nesting`.
    """

    def __init__(
        self,
        jaxpr: Any,
        functions: Collection[Unary],
        why_kept: Callable[[Equation], str | None] = lambda eqn: None,
        is_opaque: Callable[[Any], bool] = lambda jaxpr: False,
        peeled: Collection[tuple[Any, int]] = (),
    ) -> None:
        self.nesting, self._why_kept = Nesting(jaxpr, functions, is_opaque, peeled), why_kept
        body = opened(jaxpr)
        consts = dict(zip(body.constvars, getattr(jaxpr, "consts", ()), strict=False))
        self.constants = Constants(consts | self.nesting.consts)
        self.equations: list[Equation] = []
        # For an equation with a plainer spelling, the steps that make that spelling's own variables.
        self.helpers: dict[Equation, list[Equation]] = {}
        self.has_annotations = False
        self._written: dict[Equation, Equation] = {}
        self._inputs: dict[Equation, list[Var]] = {}
        self._passed: dict[Var, tuple[Var, Equation]] = {}  # What each is the same as, and by which step.
        for eqn in self.nesting.equations(lambda call: True):
            self._add(eqn)
        self.results = list(map(self.resolved, body.outvars))
        self.outputs = set(variables(self.results))
        self.equations = live_equations(self.equations, self.results)
        self.places = {eqn: place for place, eqn in enumerate(self.equations)}
        self._makers = {var: eqn for eqn in self.equations for var in eqn.outvars}
        self._users: dict[Var, list[Equation]] = collections.defaultdict(list)
        for eqn in self.equations:
            for var in variables(eqn.invars):
                self._users[var].append(eqn)
        self._analyses: dict[Any, Any] = {}

    def _add(self, written: Equation) -> None:
        steps = [written]
        if spelling := plainer_spelling(written, self.constants):
            steps = [
                written.replace(
                    primitive=each.primitive, params=each.params, invars=each.invars, outvars=each.outvars
                )
                for each in inlined(written, spelling)[0]
            ]
            self.helpers[written] = [each for each in steps if each.outvars[0] not in written.outvars]
        for step in steps:
            self.constants.add(step)
            if (source := passed_on(step, self.constants)) is not None and self._may_drop(written):
                self._passed[step.outvars[0]] = (
                    self.resolved(source),
                    (passing := step.replace(invars=[source])),
                )
                self._written[passing] = written
                self.has_annotations |= step.primitive.name in ANNOTATIONS
                continue
            eqn = step
            if self._passed and not self._passed.keys().isdisjoint(variables(step.invars)):
                eqn = step.replace(invars=list(map(self.resolved, step.invars)))
                self._inputs[eqn] = step.invars
            if eqn is not written:
                self._written[eqn] = written
            self.equations.append(eqn)

    def _may_drop(self, eqn: Equation) -> bool:
        rule = self.rule_around(eqn)
        return not (self.why_kept(eqn) or (rule and eqn.outvars[0] in rule.eqn.outvars))

    def resolved(self, var: Var) -> Var:
        """The graph's variable for one of the program's."""
        return var if isinstance(var, Literal) or var not in self._passed else self._passed[var][0]

    def written(self, eqn: Equation) -> Equation:
        """The program's equation for one of the graph's."""
        return self._written.get(eqn, eqn)

    def written_maker(self, var: Var) -> Equation | None:
        """Likewise for the maker of a variable, which may be one that the graph leaves out."""
        if not isinstance(var, Literal) and var in self._passed:
            return self.written(self._passed[var][1])
        return (eqn := self.maker(var)) and self.written(eqn)

    def dropped_before(self, eqn: Equation, place: int) -> list[Equation]:
        """The steps that pass one of its inputs on to it, the last one first."""
        steps, var = [], self._inputs.get(eqn, eqn.invars)[place]
        while not isinstance(var, Literal) and var in self._passed:
            steps.append(self._passed[var][1])
            var = steps[-1].invars[0]
        return steps

    def analysis(self, analyse: Callable[..., T], *arguments: Any) -> T:
        """`analyse(self, *arguments)`, computed once for all the patterns that ask."""
        if (key := (analyse, *arguments)) not in self._analyses:
            self._analyses[key] = analyse(self, *arguments)
        return self._analyses[key]

    def add_constant(self, value: np.ndarray) -> Var:
        var = core.Var(jax.typeof(value))
        self.nesting.consts[var] = value
        self.constants.store(var, value)
        return var

    def number(self, var: Var) -> float | None:
        """The constant that fills it."""
        return None if (scalar := self.constants.scalar(var)) is None else float(scalar)

    def maker(self, var: Var, *primitives: str) -> Equation | None:
        """The equation that makes `var`, if it is one of the `primitives`, or none is given."""
        eqn = None if isinstance(var, Literal) else self._makers.get(var)
        return None if eqn is None or (primitives and eqn.primitive.name not in primitives) else eqn

    def place_of(self, var: Var) -> int:
        """Of its maker. An input comes before all."""
        return self.places[eqn] if (eqn := self.maker(var)) else -1

    def users(self, var: Var, *primitives: str) -> list[Equation]:
        """An equation that takes `var` twice is listed twice."""
        users = self._users.get(var, [])
        return [eqn for eqn in users if eqn.primitive.name in primitives] if primitives else users

    def why_kept(self, eqn: Equation) -> str | None:
        return self._why_kept(self.written(eqn))

    def enclosing(self, eqn: Equation) -> list[NestedCall]:
        """Outermost first."""
        return self.nesting.enclosing(self.written(eqn))

    def rule_around(self, eqn: Equation) -> NestedCall | None:
        """The call whose custom rule gives the derivative, in place of the equation's own."""
        return next((call for call in self.enclosing(eqn) if call.function), None)

    def skippable(self, var: Var, *primitives: str) -> Equation | None:
        """Like `maker`, for a step on the way to an operand, which stays in the program if others use it."""
        eqn = self.maker(var, *primitives)
        is_ruled = eqn and var.aval.dtype != np.bool_ and self.rule_around(eqn)
        return None if eqn is None or self.why_kept(eqn) or is_ruled else eqn

    def unwidened(self, var: Var) -> Var:
        """Before any casts that keep every value, and any `pvary`, which our ops do in float32."""
        while (eqn := self.skippable(var, "convert_element_type", "pvary")) and (
            eqn.primitive.name == "pvary" or is_widening(eqn)
        ):
            var = eqn.invars[0]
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

    def following(self, starts: Iterable[Var], goes_on: Callable[[Var], bool]) -> Iterator[Equation]:
        """In the program's order, the users of `starts`, and of any result that `goes_on` accepts by then."""
        waiting = sorted({self.places[eqn] for var in starts for eqn in self.users(var)})
        seen = set(waiting)
        for _ in range(_MOST_FOLLOWED):
            if not waiting:
                return
            yield (eqn := self.equations[heapq.heappop(waiting)])
            for place in {
                self.places[user] for var in eqn.outvars if goes_on(var) for user in self.users(var)
            } - seen:
                heapq.heappush(waiting, place)
                seen.add(place)

    def leading_to(self, ends: Iterable[Var], goes_on: Callable[[Var], bool]) -> list[Equation]:
        """In the program's order, the makers of `ends`, and of any of their inputs that `goes_on` accepts."""
        queue = list(dict.fromkeys(filter(None, map(self.maker, ends))))
        found = set(queue)
        for eqn in queue:
            for var in variables(eqn.invars):
                if (source := self.maker(var)) and source not in found and goes_on(var):
                    found.add(source)
                    queue.append(source)
        return sorted(found, key=self.places.__getitem__)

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
