"""Keeps XLA from storing a block's float32 steps on an accelerator, where memory traffic sets the speed.

It would store an exponential that two reductions read. Here each round of reductions reads the products'
results through a barrier of its own, and so computes its steps again.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import Literal

from jaxops.ir import elementwise, jaxprs
from jaxops.ir.axes import MOVES
from jaxops.ir.jaxprs import Equation, Program, Var, element_count, live_equations, variables

_EXACT = {*MOVES, "concatenate", "convert_element_type", "iota", "pad", "select_n", "split", "stop_gradient"}
_FUSIBLE = _EXACT | elementwise.PRIMITIVES


def _repeatable(equations: Sequence[Equation], least: int) -> dict[Var, Equation]:
    """An array that is compared with its own maximum is stored, if computing it twice may change a bit."""
    readers = collections.defaultdict(set)
    for eqn in equations:
        for var in variables(eqn.invars):
            readers[var].add(eqn.primitive.name)
    ends = (eqn for eqn in equations if eqn.primitive.name not in _FUSIBLE)
    before = live_equations(equations, [var for eqn in ends for var in eqn.invars])
    read_later = {var for eqn in before for var in eqn.outvars}  # Unlike a weight's gradient.
    found: dict[Var, Equation] = {}
    inexact: set[Var] = set()
    for eqn in (eqn for eqn in equations if eqn.primitive.name in _FUSIBLE):
        for var in (var for var in eqn.outvars if element_count(var) >= least and var in read_later):
            if eqn.primitive.name not in _EXACT or not inexact.isdisjoint(variables(eqn.invars)):
                if "eq" in readers[var] and readers[var] & {"reduce_max", "reduce_min"}:
                    continue
                inexact.add(var)
            found[var] = eqn
    return found


def in_passes(program: Program, least: int, inputs: Sequence[Any]) -> list[Any]:
    """Runs a program that has no calls. An array of at least so many elements is large."""
    equations = program.eqns
    repeated = _repeatable(equations, least)
    inputs_of_repeated = (var for eqn in repeated.values() for var in variables(eqn.invars))
    sources = {var for var in inputs_of_repeated if var not in repeated and element_count(var) >= least}
    stored = dict(zip([*program.constvars, *program.invars], [*program.consts, *inputs], strict=True))
    rounds: dict[Var, int] = collections.defaultdict(int)  # After which each can be computed.
    known: dict[int, dict[Var, Any]] = collections.defaultdict(dict)

    def read(var: Var, turn: int) -> Any:
        if isinstance(var, Literal):
            return var.val
        if var not in known[turn] and var in sources:
            # Two barriers on one array would be merged, so each takes the last one's result.
            known[turn][var] = stored[var] = lax.optimization_barrier(stored[var])
        return known[turn].get(var, stored.get(var))

    def run(eqn: Equation, turn: int) -> list[Any]:
        step = Program((), (), variables(eqn.invars), [eqn], eqn.outvars)
        return jaxprs.evaluate(step, [read(var, turn) for var in step.invars], jaxprs.bind)

    def prepare(wanted: Sequence[Var], turn: int) -> None:
        missing = [eqn for eqn in dict.fromkeys(repeated.values()) if eqn.outvars[0] not in known[turn]]
        for eqn in live_equations(missing, wanted):
            known[turn].update(zip(eqn.outvars, run(eqn, turn), strict=True))

    for eqn in equations:
        turn = max((rounds[var] for var in variables(eqn.invars)), default=0)
        if not all(var in repeated for var in eqn.outvars):
            if any(element_count(var) >= least for var in eqn.invars):
                prepare(eqn.invars, turn := turn + 1)
            stored.update(zip(eqn.outvars, run(eqn, turn), strict=True))
        rounds.update(dict.fromkeys(eqn.outvars, turn))
    prepare(program.outvars, last := max(rounds.values(), default=0))
    return [read(var, last) for var in program.outvars]
