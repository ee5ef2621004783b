"""A region as a program of its own, without calls, placements, or any variable of the graph's."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core, source_info_util
from jax.extend.core import Literal

from jaxops.base import compat
from jaxops.fusion.patterns.tiling.links import KNOWN, PASSING
from jaxops.fusion.patterns.tiling.lookups import respelling
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.constants import Constants
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation, Program, Var, live_equations, opened, variables

_INLINED = Call.JIT | Call.CHECKPOINT | Call.CLOSED


def is_inexact(var: Var) -> bool:
    return bool(jnp.issubdtype(var.aval.dtype, jnp.inexact))


def is_understood(eqn: Equation) -> bool:
    """With all that it calls, apart from derivative rules."""
    if not is_call(eqn, _INLINED | Call.CUSTOM_RULE):
        return eqn.primitive.name in KNOWN
    return all(map(is_understood, opened(body_of(eqn)).eqns))


@dataclasses.dataclass(frozen=True, eq=False)
class OwnRule:
    """A function with a derivative rule. JAX keeps that as Python, which may name the whole arrays' shapes.

    So it is traced at those shapes, and then shortened like any other steps.
    """

    call: Equation
    blamed: Equation

    @property
    def is_reverse(self) -> bool:
        return is_call(self.call, Call.CUSTOM_VJP)

    @functools.cached_property
    def varied(self) -> list[int]:
        """The places of the inputs that may be differentiated. The first few are closed over."""
        inputs = list(enumerate(self.call.invars))[self.call.params["num_consts"] :]
        return [place for place, var in inputs if is_inexact(var)]

    @functools.cached_property
    def floats(self) -> list[int]:
        """The places of the results that have derivatives."""
        return [place for place, var in enumerate(self.call.outvars) if is_inexact(var)]

    @functools.cached_property
    def body(self) -> "Flat":
        return flattened(body_of(self.call), self.blamed)

    @functools.cached_property
    def derivative(self) -> "Flat":
        """From the inputs and the tangents or cotangents, to the results and theirs."""
        call = self.call

        def both(inputs: list[Array], seeds: list[Array]) -> Any:
            def function(*varied: Array) -> Any:
                given = dict(enumerate(inputs)) | dict(zip(self.varied, varied, strict=True))
                results = jaxprs.bind(call, list(given.values()))
                return [results[place] for place in self.floats], results

            varied = [inputs[place] for place in self.varied]
            if not self.is_reverse:
                return jax.jvp(function, varied, seeds, has_aux=True)[:0:-1]
            _, pull_back, results = jax.vjp(function, *varied, has_aux=True)
            return results, pull_back(seeds)

        seeds = (
            (call.outvars[i] for i in self.floats)
            if self.is_reverse
            else (call.invars[i] for i in self.varied)
        )
        try:
            with call.ctx.manager, compat.inspectable_calls(), compat.own_tracebacks():
                jaxpr = jax.make_jaxpr(both)([var.aval for var in call.invars], [var.aval for var in seeds])
        except Exception as error:  # A user's rule may refuse to be traced.
            raise UnlikeError(self.blamed, f"its derivative rule raises {type(error).__name__}") from None
        return flattened(jaxpr, self.blamed)


@dataclasses.dataclass(frozen=True, eq=False)
class Flat:
    program: Program
    constants: Constants
    rules: dict[Equation, OwnRule]
    blamed: dict[Equation, Equation]  # For each step, the graph's that it comes from.

    def signature(self, is_jaxs: Any) -> Hashable:
        """Equal ones compute the same. `is_jaxs` gives the function of a rule that is JAX's own."""
        program = self.program
        made = (var for eqn in program.eqns for var in eqn.outvars)
        places = {var: place for place, var in enumerate([*program.constvars, *program.invars, *made])}

        def atoms(each: Sequence[Var]) -> Hashable:
            return tuple(
                (var.aval, np.asarray(var.val).tobytes() if isinstance(var, Literal) else places[var])
                for var in each
            )

        def identity(eqn: Equation) -> Hashable:
            if (rule := self.rules.get(eqn)) is None:
                return eqn.primitive, tuple(eqn.params.items())
            function = is_jaxs(self.blamed[eqn])
            return (function, rule.body.signature(is_jaxs)) if function else tuple(rule.call.params.items())

        steps = (
            (identity(eqn), atoms([*eqn.invars, *eqn.outvars]), eqn.source_info.name_stack)
            for eqn in program.eqns
        )
        return *map(id, program.consts), atoms(program.invars), *steps, atoms(program.outvars)


class Flattening:
    def __init__(self) -> None:
        self._steps: list[Equation] = []
        self._consts: dict[Var, Any] = {}
        self._constants = Constants({})
        self._makers: dict[Var, Equation] = {}
        self._rules: dict[Equation, OwnRule] = {}
        self._blamed: dict[Equation, Equation] = {}

    def add_jaxpr(
        self, jaxpr: Any, inputs: Sequence[Var], blamed: Equation, scopes: Sequence[str]
    ) -> list[Var]:
        body = opened(jaxpr)
        known = dict(zip(body.invars, inputs, strict=True))
        for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
            if isinstance(value, jax.core.Tracer):
                raise UnlikeError(blamed, "its derivative rule closes over a traced array")
            self._consts[known.setdefault(var, core.Var(var.aval))] = value
            self._constants.store(known[var], np.asarray(value))

        def read(atoms: Sequence[Var]) -> list[Var]:
            return [var if isinstance(var, Literal) else known[var] for var in atoms]

        for eqn in live_equations(body.eqns, body.outvars):
            known.update(zip(eqn.outvars, self.add(eqn, read(eqn.invars), blamed, scopes), strict=True))
        return read(body.outvars)

    def add(
        self, eqn: Equation, inputs: Sequence[Var], blamed: Equation, scopes: Sequence[str] = ()
    ) -> list[Var]:
        """Gives the step's results. Of its scopes it keeps only ours, which autocast reads."""
        name = eqn.primitive.name
        scopes = [*scopes, *(each for each in compat.scope_names(eqn) if each.startswith("jaxops_"))]
        if name in PASSING:
            return list(inputs)
        if is_call(eqn, _INLINED):
            return self.add_jaxpr(body_of(eqn), inputs, blamed, scopes)
        if eqn.effects:
            raise UnlikeError(blamed, f"{name} has side effects")
        if name not in KNOWN and not is_call(eqn, Call.CUSTOM_RULE):
            raise UnlikeError(blamed, f"{name} can't run on a block of rows")
        step = eqn.replace(
            invars=list(inputs),
            outvars=[core.Var(var.aval) for var in eqn.outvars],
            params=eqn.params | {key: None for key in ("sharding", "out_sharding") if key in eqn.params},
            source_info=eqn.source_info.replace(name_stack=source_info_util.NameStack()),
        )
        step = jaxprs.in_scope(step, *scopes)
        if spelling := respelling(step, self._maker, self._constants):
            return self.add_jaxpr(spelling, inputs, blamed, scopes)
        if is_call(eqn, Call.CUSTOM_RULE):
            self._rules[step] = OwnRule(eqn, blamed)
        self._steps.append(step)
        self._constants.add(step)
        self._makers |= dict.fromkeys(step.outvars, step)
        self._blamed[step] = blamed
        return list(step.outvars)

    def _maker(self, var: Var) -> Equation | None:
        return self._makers.get(var) if variables([var]) else None

    def finished(self, inputs: Sequence[Var], results: Sequence[Var]) -> Flat:
        steps = live_equations(self._steps, results)
        rules = {eqn: self._rules[eqn] for eqn in steps if eqn in self._rules}
        program = Program(list(self._consts), list(self._consts.values()), inputs, steps, results)
        return Flat(program, self._constants, rules, self._blamed)


def flattened(jaxpr: Any, blamed: Equation) -> Flat:
    flattening, inputs = Flattening(), [core.Var(var.aval) for var in opened(jaxpr).invars]
    return flattening.finished(inputs, flattening.add_jaxpr(jaxpr, inputs, blamed, ()))
