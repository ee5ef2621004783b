"""Goes through a jaxpr and all that it calls: to visit each equation, to sum them up, or to change them."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from jaxops.base import compat
from jaxops.ir import jaxprs
from jaxops.ir.calls import inner_jaxprs, trips
from jaxops.ir.jaxprs import Equation

T = TypeVar("T")
Predicate = Callable[[Equation], bool]


class Visit(NamedTuple):
    """An equation, as one chain of calls reaches it."""

    eqn: Equation
    callers: tuple[Equation, ...] = ()  # Outermost first.

    @property
    def path(self) -> tuple[Equation, ...]:
        return *self.callers, self.eqn

    @property
    def repeats(self) -> int:
        return math.prod(map(trips, self.callers))

    @property
    def scopes(self) -> tuple[str, ...]:
        """An equation's own name stack starts at its jaxpr."""
        return tuple(name for eqn in self.path for name in compat.scope_names(eqn))

    @property
    def tracebacks(self) -> tuple[Any, ...]:
        """Innermost first."""
        return tuple(eqn.source_info.traceback for eqn in reversed(self.path))


def _always(eqn: Equation) -> bool:
    return True


def walk(jaxpr: Any, enters: Predicate = _always, callers: tuple[Equation, ...] = ()) -> Iterator[Visit]:
    """Each equation in order, and after a call that it `enters`, the equations inside."""
    for eqn in jaxpr.eqns:
        yield (visit := Visit(eqn, callers))
        for body in inner_jaxprs(eqn) if enters(eqn) else ():
            yield from walk(body, enters, visit.path)


def fold(
    jaxpr: Any,
    of_equation: Callable[[Equation, list[T]], T],
    total: Callable[[Iterator[T]], T],
    enters: Predicate = _always,
) -> T:
    """`of_equation` also gets the total of each jaxpr inside it. One that many calls share is read once."""

    @functools.cache
    def of_jaxpr(body: Any) -> T:
        return total(
            of_equation(eqn, list(map(of_jaxpr, inner_jaxprs(eqn) if enters(eqn) else ())))
            for eqn in body.eqns
        )

    return of_jaxpr(jaxpr)


def contains(jaxpr: Any, is_wanted: Predicate, enters: Predicate = _always) -> bool:
    return fold(jaxpr, lambda eqn, inner: is_wanted(eqn) or any(inner), any, enters)


def is_or_contains(eqn: Equation, is_wanted: Predicate) -> bool:
    return is_wanted(eqn) or any(contains(body, is_wanted) for body in inner_jaxprs(eqn))


def rewrite(
    jaxpr: Any, change: Callable[[Visit, Equation], Equation], callers: tuple[Equation, ...] = ()
) -> Any:
    """`change` also gets the equation with its own jaxprs already changed. What doesn't change is shared."""

    def changed(visit: Visit) -> Equation:
        return change(visit, jaxprs.with_bodies(visit.eqn, lambda body: rewrite(body, change, visit.path)))

    return jaxprs.with_equations(jaxpr, [changed(Visit(eqn, callers)) for eqn in jaxpr.eqns])
