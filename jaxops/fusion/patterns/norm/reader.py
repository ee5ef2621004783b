"""Reads the arithmetic that follows an array as polynomials in that array, its moments and one root."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.patterns.norm.polynomials import ZERO, Polynomial, monomial
from jaxops.ir.axes import VIEWS, Axes, Axis, Layout, after, covered, joined, overlap, size_of
from jaxops.ir.graph import Graph, fits_our_ops, is_float_cast
from jaxops.ir.jaxprs import Equation, Var, element_count
from jaxops.ir.roots import Root, exponent_of, numerator_under, sums_behind
from jaxops.ir.terms import Term

# x, the means of x and of x² over the features, and 1 / sqrt(variance + epsilon).
X, MEAN, SQUARES, RSTD = OWN = ("x", "mean", "squares", "rstd")
_MOST_TERMS = 16


class PartialMean(NamedTuple):
    """MEAN or SQUARES, but for some features that it is still to be averaged over."""

    of: str
    rest: frozenset[Axis]


_VARIANCES = {
    False: Polynomial.single(1, (SQUARES, 1)),
    True: Polynomial.single(1, (SQUARES, 1)) + Polynomial.single(-1, (MEAN, 2)),
}


class Expression(NamedTuple):
    layout: Layout
    polynomial: Polynomial


class Radicand(NamedTuple):
    """factor * (variance + epsilon). Without `centres`, the variance is the mean square."""

    centres: bool
    factor: float
    epsilon: Polynomial

    @classmethod
    def of(cls, polynomial: Polynomial) -> "Radicand | None":
        parts = polynomial.by_powers_of(OWN)
        epsilon, factor = (
            parts.pop(monomial(), ZERO),
            polynomial.terms.get(monomial((SQUARES, 1)), 0),
        )
        rest = polynomial + epsilon.times(-1)
        centres = next(
            (
                key
                for key, variance in _VARIANCES.items()
                if factor > 0 and rest.is_close(variance.times(factor))
            ),
            None,
        )
        return None if centres is None else cls(centres, factor, epsilon.times(1 / factor))


def _squared(term: Term, reach: int = 4) -> Term | None:
    """What it is the square of, apart from constants and casts."""
    varying = [each for each in term.inputs if each.number is None]
    if term.step and (exponent_of(term.graph, term.step) == 2 or (term.name == "mul" and len(varying) == 2)):
        return varying[0].inputs[0] if varying[0].name == "abs" else varying[0]
    passes = term.name in ("add", "convert_element_type", "div", "mul") and len(varying) == 1
    return _squared(varying[0], reach - 1) if passes and reach else None


def _whole_sum(graph: Graph, total: Equation) -> tuple[Var, Layout, Axes]:
    """What it sums, with its axes and the summed ones. A mean of means is one sum."""
    moves, var = list[Equation](), total.invars[0]
    while (eqn := graph.maker(var, "reduce_sum", "div", "mul", *VIEWS)) and len(moves) < 8:
        if eqn.primitive.name == "reduce_sum":
            summed, whole, features = _whole_sum(graph, eqn)
            layout: Layout | None = whole.without(eqn.params["axes"]) if summed is eqn.invars[0] else None
            for move in reversed(moves):
                layout = layout and (after(move, layout) if move.primitive.name in VIEWS else layout)
            if layout and not layout.is_broadcast:
                return summed, whole, features + layout.along(total.params["axes"])
        if eqn.primitive.name == "reduce_sum" or any(graph.number(each) is None for each in eqn.invars[1:]):
            break
        moves.append(eqn)
        var = eqn.invars[0]
    layout = Layout.of(total.invars[0])
    return total.invars[0], layout, layout.along(total.params["axes"])


def inputs_of(graph: Graph, root: Root) -> Iterator[tuple[Term, Axes]]:
    """The arrays that it might normalise, the likeliest first, each with its features."""
    for total in root.sums:
        summed, layout, features = _whole_sum(graph, total)
        if not (base := _squared(Term(graph, summed, layout))):
            continue
        size = element_count(summed)
        earlier = [each for each in base.inputs if element_count(each.source.var) == size]
        is_centred = (
            base.name in ("add", "sub")
            and len(earlier) == 1
            and any(sums_behind(graph, each.var) for each in base.inputs if each not in earlier)
        )
        for term in (
            [*earlier, base]
            if is_centred
            else [base, *earlier[: base.name in ("div", "mul") and len(earlier) == 1]]
        ):
            *_, x = (
                each for each in [term, *term.sources()] if each is term or element_count(each.var) == size
            )
            if not x.layout.is_sliced and x.layout.shape and covered(x.layout.axes) == covered(layout.axes):
                yield x, features


class NormReader:
    def __init__(self, x: Term, features: Axes, root: Equation) -> None:
        self.graph, self.x, self.features, self.root = x.graph, x, features, root
        self.rows = tuple(axis for axis in x.layout.axes if not overlap([axis], features))
        self.radicand: Radicand | None = None
        self._numerator = numerator_under(self.graph, root)
        self.terms: dict[Term, None] = {}  # The other symbols, as they came.
        self.rounded_sums: set[Term] = set()  # What the program adds a constant to in 16 bits.
        self.known = {x.var: Expression(x.layout, Polynomial.single(1, (X, 1)))}
        self.strangers: list[Equation] = []
        for eqn in self.graph.following([x.var], self.known.__contains__):
            value = self._read(eqn) if len(eqn.outvars) == 1 and fits_our_ops(*eqn.outvars) else None
            if value and self._may_lead_to_a_norm(value.polynomial):
                self.known[eqn.outvars[0]] = value
            else:
                self.strangers.append(eqn)

    @property
    def is_centred(self) -> bool:
        if self.radicand:
            return self.radicand.centres
        return any(MEAN in value.polynomial.symbols for value in self.known.values())

    def _may_lead_to_a_norm(self, polynomial: Polynomial) -> bool:
        symbols = polynomial.symbols
        if any(isinstance(each, PartialMean) for each in symbols):
            return (
                not any(isinstance(each, Term) or each in (X, SQUARES, RSTD) for each in symbols)
                and len(polynomial.terms) <= _MOST_TERMS
            )
        is_small = len(polynomial.terms) <= _MOST_TERMS and all(
            abs(power) <= 2 for key in polynomial.terms for _, power in key
        )
        has_rows = any(isinstance(each, Term) and each.spans(self.rows) for each in symbols)
        return is_small and not symbols.isdisjoint(OWN) and (RSTD in symbols or not has_rows)

    def _named(self, layout: Layout) -> Layout:
        """A statistic may meet the scale before it meets x. Its new axes are then the features."""
        if not layout.is_broadcast or overlap(layout.axes, self.features):
            return layout
        places = [place for place, dim in enumerate(layout.dims) if dim and not dim[0].origin]
        named = Layout((self.features,)).reshaped([layout.shape[place] for place in places])
        dims = dict(zip(places, named.dims, strict=True)) if named else {}
        return layout.with_dims(dims.get(place, dim) for place, dim in enumerate(layout.dims))

    def _filled(self, layout: Layout, polynomial: Polynomial) -> Layout:
        """A statistic that is repeated for each channel of its group has the axes of x's channels."""

        def filled(dim: Axes) -> Axes:
            is_mixed = len({axis.origin is None for axis in dim}) == 2 and X not in polynomial.symbols
            for own in self.x.layout.dims if is_mixed else ():
                split = Layout((own,)).reshaped([axis.size for axis in dim])
                if split and all(
                    (axis,) == digits if axis.origin else not overlap(digits, self.rows)
                    for axis, digits in zip(dim, split.dims, strict=True)
                ):
                    return split.axes
            return dim

        return layout.with_dims(map(filled, layout.dims))

    def _outside(self, var: Var, layout: Layout, divides: bool) -> Polynomial | None:
        term = Term(self.graph, var, layout.of_input(var))
        if term.number is not None:
            return Polynomial.single(term.number) if math.isfinite(term.number) else None
        if term.layout.is_broadcast:
            return None
        for inner, offset in (term.inputs, term.inputs[::-1]) if term.name == "add" and not divides else ():
            if offset.number is not None and math.isfinite(offset.number):
                self.rounded_sums.update([inner] if inner.dtype != FLOAT32 and offset.number else [])
                return self._symbol(inner) + Polynomial.single(offset.number)
        return self._symbol(term)

    def _symbol(self, term: Term) -> Polynomial:
        self.terms[term] = None
        return Polynomial.single(1, (term, 1))

    def _read(self, eqn: Equation) -> Expression | None:
        name, params = eqn.primitive.name, eqn.params
        inputs = [None if isinstance(var, Literal) else self.known.get(var) for var in eqn.invars]
        first = next(filter(None, inputs))
        if name in VIEWS:
            return (layout := after(eqn, first.layout)) and first._replace(
                layout=self._filled(layout, first.polynomial)
            )
        if is_float_cast(eqn):
            return first
        if name == "reduce_sum":
            rest = first.layout.without(params["axes"])
            total = self._summed(first.polynomial, first.layout.along(params["axes"]), rest)
            return Expression(rest, total) if total else None
        if eqn is self.root:
            return self._rooted(first, exponent_of(self.graph, eqn) or 0)
        if self._numerator and eqn.outvars[0] is self.root.invars[0]:
            return first if len(self.graph.users(eqn.outvars[0])) == 1 else None  # The root inverts it.
        if name == "abs":
            is_squared = all(exponent_of(self.graph, user) == 2 for user in self.graph.users(eqn.outvars[0]))
            return first if is_squared else None
        if name not in ("add", "div", "max", "mul", "neg", "sub"):
            raised = first.polynomial.power(exponent_of(self.graph, eqn)) if inputs[0] else None
            return Expression(first.layout, raised) if raised else None
        if not (layout := joined([each.layout for each in inputs if each], eqn.outvars[0].aval.shape)):
            return None
        layout = layout if all(inputs) else self._named(layout)
        operands: list[Any] = [
            each.polynomial if each else self._outside(var, layout, name == "div" and var is eqn.invars[1])
            for each, var in zip(inputs, eqn.invars, strict=True)
        ]
        result = None if None in operands else _arithmetic(name, *operands)
        return Expression(layout, result) if result else None

    def _rooted(self, value: Expression, power: float) -> Expression | None:
        is_whole = not any(isinstance(each, PartialMean) for each in value.polynomial.symbols)
        self.radicand = found = Radicand.of(value.polynomial) if is_whole else None
        factor, power = (self._numerator**power, -power) if self._numerator else (1.0, power)
        return found and value._replace(
            polynomial=Polynomial.single(factor * found.factor**power, (RSTD, int(-2 * power)))
        )

    def _summed(self, polynomial: Polynomial, axes: Axes, rest: Layout) -> Polynomial | None:
        """Over all the features, over some, or over those that an earlier sum left."""
        left = tuple(axis for axis in rest.axes if overlap([axis], self.features))
        if not isinstance(count := size_of(axes), int):
            return None
        if covered(axes + left) == covered(self.features) and not overlap(left, self.rows):
            before = {MEAN: monomial((X, 1)), SQUARES: monomial((X, 2))}
        else:
            before = {name: monomial((PartialMean(name, covered(axes)), 1)) for name in (MEAN, SQUARES)}
            if left or not any(isinstance(each, PartialMean) for each in polynomial.symbols):
                return None
        means: dict[Any, Any] = {
            key: ((PartialMean(name, covered(left)) if left else name, 1),) for name, key in before.items()
        }
        parts = polynomial.by_powers_of(polynomial.symbols - {MEAN})
        if not parts.keys() <= {monomial(), *means}:
            return None
        return sum(
            (each * Polynomial.single(count, *means.get(key, ())) for key, each in parts.items()), ZERO
        )


def _arithmetic(name: str, a: Polynomial, b: Polynomial = ZERO) -> Polynomial | None:
    if name == "max":  # A floor of 0 changes no true variance.
        variance = a if b.number == 0 else b if a.number == 0 else None
        return (
            variance if variance and (found := Radicand.of(variance)) and found.epsilon.number == 0 else None
        )
    if name == "div":
        return (inverse := b.power(-1)) and a * inverse
    return (
        a.times(-1) if name == "neg" else a * b if name == "mul" else a + b.times(1 if name == "add" else -1)
    )
