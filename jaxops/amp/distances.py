"""Finds the products that are the cross term of a squared distance, |a|² - 2 a·b + |b|².

Near neighbours differ by far less than any of the three terms, so rounding one changes which is nearest.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxops.base import compat
from jaxops.dispatch.batching import depth
from jaxops.dispatch.op_call import op_p
from jaxops.ir import jaxprs
from jaxops.ir.axes import VIEWS, Axis, Layout, Whole, after, covered, spanning
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, call_kind, carry_of, first_body_operand, inner_jaxprs, is_call
from jaxops.ir.jaxprs import Equation, Var, opened

_SCOPE = "jaxops_cross_term"
_COPIES = (
    "abs",
    "convert_element_type",
    "copy",
    "name",
    "neg",
    "pvary",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
)
_MOST_TERMS = 8  # Of one sum. A residual stream has many more, and the oldest are forgotten.
# Shared calls may nest. After so many equations, each function is followed only at its first call.
_BUDGET = 100_000
# Where an equation is: for each call around it, that call's place and the body's. Then its own place.
EquationPath = tuple[int, ...]
_marked_copies = JaxprCache()


class _Along(NamedTuple):
    """An array, and some of its axes."""

    source: Hashable
    axes: frozenset[Axis]


@dataclasses.dataclass(frozen=True)
class _View:
    """A constant times the elements of `source`, or of their squares."""

    source: Hashable
    layout: Layout
    is_squared: bool = False

    def along(self, axes: Sequence[int]) -> _Along:
        return _Along(self.source, covered(axis for axis in self.layout.along(axes) if axis.origin))


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Of sums of squares, products and anything else. A product is listed for each operand."""

    squares: tuple[tuple[EquationPath, _Along], ...] = ()  # A product may make one too.
    products: tuple[tuple[EquationPath, _Along], ...] = ()
    is_root: bool = False  # A norm, which counts once it is squared again.


class _Algebra(NamedTuple):
    view: _View | None = None  # None for a constant.
    sum: _Sum = _Sum()

    @property
    def is_number(self) -> bool:
        return self.view is None or (
            not any(axis.origin for axis in self.view.layout.axes) and self.sum == _Sum()
        )


@functools.lru_cache(maxsize=1024)
def _own_layout(shape: tuple[Any, ...]) -> Layout:
    return Layout(tuple(spanning(Whole(place, size), size) for place, size in enumerate(shape)))


def _new(var: Var, terms: _Sum = _Sum()) -> _Algebra:
    return _Algebra(_View(object(), _own_layout(getattr(var.aval, "shape", ()))), terms)


class _DistanceSearch:
    def __init__(self) -> None:
        self.found: set[EquationPath] = set()
        self._budget, self._seen = _BUDGET, set[Any]()

    def through(self, jaxpr: Any, inputs: Sequence[_Algebra], path: EquationPath) -> list[_Algebra]:
        body = opened(jaxpr)
        known = {var: _new(var) for var in body.constvars} | dict(zip(body.invars, inputs, strict=True))

        def read(each: Sequence[Var]) -> list[_Algebra]:
            return [_Algebra() if isinstance(var, Literal) else known[var] for var in each]

        self._budget -= len(body.eqns)
        self._seen.add(body)
        for place, eqn in enumerate(body.eqns):
            known.update(zip(eqn.outvars, self._results(eqn, read(eqn.invars), (*path, place)), strict=True))
        return read(body.outvars)

    def _results(self, eqn: Equation, inputs: list[_Algebra], path: EquationPath) -> list[_Algebra]:
        if factors := _factors(eqn):
            return [_new(var, _product(eqn, factors, inputs, path)) for var in eqn.outvars]
        bodies = inner_jaxprs(eqn)
        results = [
            self.through(body, _entering(eqn, body, inputs), (*path, index))
            for index, body in enumerate(bodies if call_kind(eqn) else ())
            if self._budget > 0 or opened(body) not in self._seen
        ]
        if results and not is_call(eqn, Call.LOOP):
            return results[-1]
        if not bodies and inputs and len(eqn.outvars) == 1 and (value := self._result(eqn, inputs, path)):
            return [value]
        return list(map(_new, eqn.outvars))

    def _result(self, eqn: Equation, inputs: list[_Algebra], path: EquationPath) -> _Algebra | None:
        name, out, first = eqn.primitive.name, eqn.outvars[0], inputs[0]
        varying = [each for each in inputs if not each.is_number]
        if not varying:
            return _Algebra()
        is_scaled = name == "mul" or (name == "div" and not first.is_number)
        if name in _COPIES or (is_scaled and len(varying) == 1):
            return (
                varying[0] if varying[0].view and len(varying[0].view.layout.dims) == out.aval.ndim else None
            )
        if name in ("add", "sub"):
            return _new(out, self._added([each.sum for each in inputs if not each.sum.is_root]))
        if (view := first.view) is None:
            return None
        if name in VIEWS:
            layout = after(eqn, view.layout)
            return (
                first._replace(view=_View(view.source, layout, view.is_squared))
                if layout
                else _new(out, first.sum)
            )
        if _is_square(eqn, inputs):
            squares = _Sum(first.sum.squares) if first.sum.is_root else _Sum()
            return (
                _new(out)
                if view.is_squared
                else _Algebra(dataclasses.replace(view, is_squared=True), squares)
            )
        if name == "reduce_sum" and view.is_squared:
            return _new(out, _Sum(((path, view.along(eqn.params["axes"])),)))
        if name == "gather" and len(first.sum.products) == 2 and len(set(first.sum.products)) == 1:
            return _new(out, _Sum(first.sum.products[:1]))  # Presumably the diagonal of x @ x.T.
        if name == "sqrt" and first.sum.squares and not first.sum.products:
            return _new(out, _Sum(first.sum.squares, is_root=True))
        return None

    def _added(self, terms: list[_Sum]) -> _Sum:
        squares = tuple(each for term in terms for each in term.squares)[-_MOST_TERMS:]
        products = tuple(each for term in terms for each in term.products)[-2 * _MOST_TERMS :]
        for (product, operand), (square, summed) in itertools.product(products, squares):
            self.found.update((product, square) if operand == summed else ())
        return _Sum(squares, products)


def _is_square(eqn: Equation, inputs: list[_Algebra]) -> bool:
    name = eqn.primitive.name
    if name == "pow":
        return isinstance(eqn.invars[1], Literal) and eqn.invars[1].val == 2
    is_by_itself = name == "mul" and inputs[0].view == inputs[1].view
    return is_by_itself or name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


def _factors(eqn: Equation) -> dict[int, Sequence[int]]:
    """Of a product, or of an op that is one: each factor's place, and its contracted axes."""
    if eqn.primitive.name == "dot_general":
        return dict(enumerate(eqn.params["dimension_numbers"][0]))
    if eqn.primitive is not op_p:
        return {}
    call = eqn.params["call"]
    return {
        call.names.index(name): [axis if axis < 0 else depth(call.maps, name) + axis]
        for name, axis in call.op.contracted_axes.items()
    }


def _product(
    eqn: Equation, factors: dict[int, Sequence[int]], inputs: list[_Algebra], path: EquationPath
) -> _Sum:
    views = [(inputs[place].view, axes) for place, axes in factors.items()]
    operands = tuple((path, view.along(axes)) for view, axes in views if view and not view.is_squared)
    place, summed = next(iter(factors.items()))
    rows = math.prod(np.delete(np.array(eqn.invars[place].aval.shape, object), list(summed)))
    is_with_itself = len(operands) == 2 and operands[0] == operands[1] and eqn.outvars[0].aval.size == rows
    return _Sum(squares=operands[:1]) if is_with_itself else _Sum(products=operands)


def _entering(eqn: Equation, body: Any, inputs: list[_Algebra]) -> list[_Algebra]:
    """The values of a body's inputs. In a loop, only the constants are what they were outside."""
    if is_call(eqn, Call.LOOP):
        inputs = inputs[: carry_of(eqn).start] if is_call(eqn, Call.SCAN) else []
    inputs = inputs[first_body_operand(eqn) :]
    return [*inputs, *map(_new, opened(body).invars[len(inputs) :])]


def _marked(jaxpr: Any, paths: frozenset[EquationPath]) -> Any:
    def equation(place: int, eqn: Equation) -> Equation:
        if (place,) in paths:
            return jaxprs.in_scope(eqn, _SCOPE) if _factors(eqn) else eqn
        inner, indices = [path[1:] for path in paths if path[0] == place], itertools.count()

        def body(each: Any) -> Any:
            index = next(indices)
            return _marked(each, frozenset(path[1:] for path in inner if path[0] == index))

        return jaxprs.with_bodies(eqn, body) if inner else eqn

    def copy() -> Any:
        equations = [equation(*each) for each in enumerate(opened(jaxpr).eqns)]
        return jaxprs.with_equations(jaxpr, equations, always=True)

    return _marked_copies.get(jaxpr, paths, copy) if paths else jaxpr


def with_cross_terms_marked(jaxpr: Any) -> Any:
    """A product that makes one of the sums of squares is marked too."""
    search = _DistanceSearch()
    search.through(jaxpr, list(map(_new, opened(jaxpr).invars)), ())
    return _marked(jaxpr, frozenset(search.found))


def is_cross_term(eqn: Equation) -> bool:
    return _SCOPE in compat.scope_names(eqn)
