"""Who makes and who uses each variable of a jaxpr."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import Literal

from jaxops.jaxprs import Equation

Var = Any
# Running one of these twice on an array gives the same array twice.
_REPEATABLE = ("convert_element_type", "pvary", "reshape", "transpose")


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_equations(
    equations: Sequence[Equation],
    outputs: Iterable[Any],
    replace: Callable[[Equation], Equation] = lambda eqn: eqn,
) -> list[Equation]:
    """Those that the outputs need. Each is replaced, last first, before its own needs are counted."""
    needed, live = set(variables(outputs)), []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append(replace(eqn))
            needed.update(variables(live[-1].invars))
    return live[::-1]


class Graph:
    """`may_absorb` says whether an equation may become part of a fused op."""

    def __init__(self, jaxpr: Any, may_absorb: Callable[[Equation], bool]) -> None:
        self.equations = live_equations(jaxpr.eqns, jaxpr.outvars)
        self.may_absorb = may_absorb
        self._outputs = set(variables(jaxpr.outvars))
        self._makers = {var: eqn for eqn in self.equations for var in eqn.outvars}
        self._users: dict[Var, list[Equation]] = collections.defaultdict(list)
        for eqn in self.equations:
            for var in variables(eqn.invars):
                self._users[var].append(eqn)

    @property
    def used(self) -> list[Var]:
        return list(self._users)

    def maker(self, var: Var, *primitives: str) -> Equation | None:
        """The equation that makes `var`, if it may be absorbed and is one of the `primitives` given."""
        eqn = None if isinstance(var, Literal) else self._makers.get(var)
        if eqn is None or (primitives and eqn.primitive.name not in primitives):
            return None
        return eqn if self.may_absorb(eqn) else None

    def users(self, var: Var) -> list[Equation]:
        """An equation that takes `var` twice is listed twice."""
        return self._users.get(var, [])

    def sole_user(self, var: Var) -> Equation | None:
        users = self.users(var)
        return users[0] if len(users) == 1 and var not in self._outputs else None

    def inputs(self, var: Var) -> list[Var]:
        return variables(self._makers[var].invars)

    def serves_only(self, var: Var, results: set[Var]) -> bool:
        """Whether `var` is used for nothing but making these."""
        return var not in self._outputs and all(
            not results.isdisjoint(eqn.outvars) for eqn in self.users(var)
        )

    def unvaried(self, var: Var) -> Var:
        """Our ops do `shard_map`'s `pvary` themselves, so that its transpose sums in float32."""
        while eqn := self.maker(var, "pvary"):
            var = eqn.invars[0]
        return var

    def are_same(self, a: Var, b: Var) -> bool:
        """Layers that share an input may each cast or reshape it."""
        if a is b:
            return True
        first, second = (self.maker(var, *_REPEATABLE) for var in (a, b))
        if first is None or second is None or first.primitive is not second.primitive:
            return False
        return first.params == second.params and self.are_same(first.invars[0], second.invars[0])
