"""Reads masks, one-hots and weights: the conditions on which an array has one value, and not its other."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.base.dtypes import FLOAT32
from jaxops.ir import elementwise
from jaxops.ir.axes import Axes, Layout, overlap
from jaxops.ir.terms import Bindings, Term

_DEEPEST, _MOST_CONDITIONS = 24, 16


def itself(values: Any) -> Any:
    return values


def _is_positive(values: Any) -> Any:
    return values > 0


def _sign(values: Any) -> Any:
    return (values > 0).astype(np.int32) - (values < 0).astype(np.int32)


class Condition(NamedTuple):
    """That `key` of its one term isn't 0, or is equal for its two. If `truth` is false, the opposite."""

    terms: tuple[Term, ...]
    key: Callable[[Any], Any] = itself
    truth: bool = True

    @property
    def axes(self) -> Axes:
        return tuple(axis for term in self.terms for axis in term.axes)

    def holds(self, *arrays: Any) -> Any:
        keys = list(map(self.key, arrays))
        holds = keys[0].astype(bool) if len(keys) == 1 else keys[0] == keys[1]
        return holds if self.truth else ~holds


Conditions = tuple[Condition, ...]  # They must all hold.


def terms_of(conditions: Iterable[Condition]) -> list[Term]:
    return [term for condition in conditions for term in condition.terms]


def all_hold(conditions: Iterable[Condition], known: Bindings, target: Layout) -> Array:
    tests = (each.holds(*(term.evaluated(known, target) for term in each.terms)) for each in conditions)
    return functools.reduce(operator.and_, tests)


class TwoValued(NamedTuple):
    """An array that is `on` where the conditions hold, and `off` elsewhere. Without any, a constant."""

    conditions: Conditions
    on: Any
    off: Any

    def where(self, truth: bool, term: Term) -> Conditions | None:
        """The conditions for `on`, or else for `off`, if those are a conjunction too."""
        if truth:
            return self.conditions
        if len(self.conditions) == 1:
            return (self.conditions[0]._replace(truth=not self.conditions[0].truth),)
        return (Condition((term,), truth=bool(self.off)),) if bool(self.on) != bool(self.off) else None


def _of_choices(term: Term, parts: list[TwoValued]) -> TwoValued | None:
    """A step on one or two choices is a choice if a single combination of them differs from the rest."""
    varying = {
        part.conditions: (part, own) for part, own in zip(parts, term.inputs, strict=True) if part.conditions
    }
    if len(varying) > 2:
        return None
    outcomes: dict[float, list[tuple[bool, ...]]] = {}
    for truths in itertools.product((True, False), repeat=len(varying)):
        holds = dict(zip(varying, truths, strict=True))
        values = [part.on if holds.get(part.conditions) else part.off for part in parts]
        operands = [
            np.asarray(value).astype(own.dtype) for value, own in zip(values, term.inputs, strict=True)
        ]
        outcomes.setdefault(float(elementwise.computed(term.step, operands)), []).append(truths)
    on, *others = sorted(outcomes, key=lambda value: len(outcomes[value]))
    if not others:
        return TwoValued((), on, on)
    if len(others) > 1 or len(outcomes[on]) > 1:
        return None
    sides: list[Any] = [
        part.where(truth, own) for (part, own), truth in zip(varying.values(), outcomes[on][0], strict=True)
    ]
    if None in sides or sum(map(len, sides)) > _MOST_CONDITIONS:
        return None
    return TwoValued(tuple(dict.fromkeys(itertools.chain(*sides))), on, others[0])


def _unconverted(term: Term) -> Term:
    """Before a cast of integers to floats, which keeps their signs."""
    is_cast = term.name == "convert_element_type" and jnp.issubdtype(term.dtype, jnp.floating)
    return term.inputs[0] if is_cast and jnp.issubdtype(term.inputs[0].dtype, jnp.integer) else term


def _tested(term: Term, key: Callable[[Any], Any], depth: int) -> Conditions:
    """Where it isn't 0, or is positive. A product or a minimum is tested by its parts, which are smaller."""
    term = _unconverted(term)
    found = choice_of(term, depth)
    if found and found.conditions and key(np.float64(found.on)) and not key(np.float64(found.off)):
        return found.conditions
    is_outer = term.name in ("mul", "min") and all(len(own.axes) < len(term.axes) for own in term.inputs)
    if not (depth and is_outer) or (term.name, key) == ("min", itself):
        return (Condition((term,), key),)
    signs = (choice_of(own, depth - 1) for own in term.inputs)
    if term.name == "min" or key is itself or any(sign and min(sign.on, sign.off) >= 0 for sign in signs):
        return tuple(each for own in term.inputs for each in _tested(own, key, depth - 1))
    return Condition(tuple(term.inputs), _sign), *(Condition((own,), _sign) for own in term.inputs)


def _of_comparison(term: Term, depth: int) -> TwoValued:
    name, inputs = term.name, term.inputs
    if name == "convert_element_type" or (name in ("eq", "ne", "gt") and inputs[1].number == 0):
        holds = _tested(inputs[0], _is_positive if name == "gt" else itself, depth)
    elif name in ("eq", "ne") and not any(jnp.issubdtype(own.dtype, jnp.floating) for own in inputs):
        return TwoValued((Condition(tuple(inputs)),), name == "eq", name != "eq")
    else:
        return TwoValued((Condition((term,)),), True, False)
    return TwoValued(holds, name != "eq", name == "eq")


def _of_stored(term: Term) -> TwoValued | None:
    """An array of zeros and one other value."""
    constants = term.graph.constants
    array = constants.array(term.var) if term.var in constants and not term.step else None
    if array is None or len(np.unique(array.flat[:64])) > 2 or len(values := np.unique(array)) != 2:
        return None
    return TwoValued((Condition((term,)),), float(values.sum()), 0.0) if 0 in values else None


def choice_of(term: Term, depth: int = _DEEPEST) -> TwoValued | None:
    """Booleans always are one."""
    if term.number is not None:
        return TwoValued((), term.number, term.number)
    known = term.graph.analysis(_known_choices)
    if term not in known:
        known[term] = _choice(term, depth)
    return known[term]


def _known_choices(graph: Any) -> dict[Term, TwoValued | None]:
    return {}


def _choice(term: Term, depth: int) -> TwoValued | None:
    if depth > 0 and term.step:
        parts: list[Any] = list(itertools.takewhile(bool, (choice_of(own, depth - 1) for own in term.inputs)))
        if len(parts) == len(term.inputs) and (found := _of_choices(term, parts)):
            return found
        if term.dtype == np.bool_:
            return _of_comparison(term, depth - 1)
    return TwoValued((Condition((term,)),), True, False) if term.dtype == np.bool_ else _of_stored(term)


def conditions_for(term: Term, truth: bool) -> Conditions:
    """Where an array of booleans has this truth."""
    found = choice_of(term)
    assert found is not None
    if not found.conditions:
        return () if bool(found.on) == truth else (Condition((term,), truth=truth),)
    return found.where(bool(found.on) == truth, term) or (Condition((term,), truth=truth),)


@dataclasses.dataclass(frozen=True)
class Weights:
    """A product. What it weighs is 0 where one of the `conditions` fails, even if that was NaN."""

    scale: float = 1.0
    conditions: Conditions = ()
    choices: tuple[TwoValued, ...] = ()  # Those without a 0.
    factors: tuple[Term, ...] = ()
    divisors: tuple[Term, ...] = ()

    def __mul__(self, other: "Weights") -> "Weights":
        lists = (
            getattr(self, name) + getattr(other, name)
            for name in ("conditions", "choices", "factors", "divisors")
        )
        return Weights(self.scale * other.scale, *lists)

    @property
    def is_constant(self) -> bool:
        return self == Weights(self.scale)

    @property
    def terms(self) -> list[Term]:
        conditions = (*self.conditions, *(each for choice in self.choices for each in choice.conditions))
        return [*terms_of(conditions), *self.factors, *self.divisors]

    def spans(self, axes: Axes) -> bool:
        return any(term.spans(axes) for term in self.terms)

    def split(self, axes: Axes) -> tuple["Weights", "Weights"]:
        """The part that varies along these axes, and the rest."""

        def part(inside: bool) -> Weights:
            return Weights(
                1.0 if inside else self.scale,
                tuple(each for each in self.conditions if overlap(each.axes, axes) == inside),
                tuple(each for each in self.choices if Weights(choices=(each,)).spans(axes) == inside),
                *(
                    tuple(each for each in terms if each.spans(axes) == inside)
                    for terms in (self.factors, self.divisors)
                ),
            )

        return part(True), part(False)

    def applied(
        self,
        array: Array,
        known: Bindings,
        target: Layout,
        guard: Callable[[Array, bool], Array] = lambda x, divides: x,
    ) -> Array:
        """In float32. `guard` has a say in each array that multiplies or, given True, divides."""
        if self == Weights():
            return array
        array = array.astype(FLOAT32) if self.scale == 1 else array.astype(FLOAT32) * self.scale
        for conditions, on, off in self.choices:
            array *= jnp.where(all_hold(conditions, known, target), np.float32(on), np.float32(off))
        for term in self.factors:
            array *= guard(term.evaluated(known, target).astype(FLOAT32), False)
        for term in self.divisors:
            array /= guard(term.evaluated(known, target).astype(FLOAT32), True)
        return jnp.where(all_hold(self.conditions, known, target), array, 0) if self.conditions else array


def _is_usable(*numbers: float) -> bool:
    return any(numbers) and all(map(math.isfinite, numbers))


def _is_mask(term: Term) -> bool:
    found = choice_of(term)
    return bool(found and {found.on, found.off} <= {0, 1})


def dividing_by(term: Term) -> Weights:
    number = term.number
    return Weights(1 / number) if number and _is_usable(number) else Weights(divisors=(term,))


def weights_of(term: Term, depth: int = 4) -> Weights:
    """Multiplying by it, taken apart."""
    if (found := choice_of(term)) and _is_usable(found.on, found.off):
        if not found.conditions:
            return Weights(found.on)
        if found.on and found.off:
            return Weights(choices=(found,))
        if conditions := found.where(bool(found.on), term):
            return Weights(float(found.on or found.off), conditions)
    inner = _unconverted(term)
    name, inputs = inner.name if depth else "", inner.inputs
    # A product of integers might wrap around, unless it is with a mask.
    if not jnp.issubdtype(inner.dtype, jnp.floating) and not (name == "mul" and any(map(_is_mask, inputs))):
        name = ""
    if name in ("mul", "div"):
        rest = weights_of(inputs[1], depth - 1) if name == "mul" else dividing_by(inputs[1])
        return weights_of(inputs[0], depth - 1) * rest
    if name == "neg":
        return Weights(-1.0) * weights_of(inputs[0], depth - 1)
    if name == "select_n" and 0 in (inputs[1].number, inputs[2].number):
        truth = inputs[1].number == 0
        return Weights(conditions=conditions_for(inputs[0], truth)) * weights_of(inputs[1 + truth], depth - 1)
    return Weights(factors=(term,))
