"""Checks that a term is the variance, or the mean square, of the array that is divided by its root."""

import math

from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.norm.terms import (
    Term,
    are_equal,
    beside_constant,
    constant,
    inputs,
    raised,
    unviewed,
)
from jaxops.ir.jaxprs import Equation

# A reciprocal that is written with seven digits agrees, as float32's own rounding does.
_TOLERANCE = 1e-6


class NotNormError(Exception):
    """The steps divide by the root of a sum, as a norm does, but mean something else."""


class Moments:
    """Reads the moments of `x`. Each method raises if its term isn't what it names, and notes the steps."""

    def __init__(self, graph: Graph, x: Term) -> None:
        self._graph, self.x = graph, x
        self._sizes = dict(zip(x.labels, x.var.aval.shape, strict=True))
        self.features: tuple[int, ...] = ()  # The labels of the axes that the sums are over.
        self.steps: set[Equation] = set()

    def mean(self, term: Term) -> None:
        self._is_x(self._averaged(term))

    def mean_square(self, term: Term) -> None:
        for base in self._squared(self._averaged(term)):
            self._is_x(base)

    def variance(self, term: Term) -> None:
        if pair := inputs(self._graph, term := unclamped(self._graph, term), "sub"):
            self.mean_square(pair[0])
            for base in self._squared(pair[1]):
                self.mean(base)
            return
        for base in self._squared(self._averaged(term)):
            if not (pair := inputs(self._graph, base, "sub")):
                raise NotNormError("the array is centred, but its squares are not")
            self._is_x(pair[0])
            self.mean(pair[1])

    def _is_x(self, term: Term) -> None:
        if not are_equal(self._graph, term, self.x):
            raise NotNormError("a sum is not of the array that is normalised, with its axes in that order")
        self.steps.update(term.steps)

    def _squared(self, term: Term) -> list[Term]:
        base = raised(self._graph, term, 2)
        if not (bases := [base] if base else inputs(self._graph, term, "mul")):
            raise NotNormError("the sum under the root is not of squares")
        return bases

    def _averaged(self, term: Term) -> Term:
        total, divisor = _divided(self._graph, term)
        total = unviewed(self._graph, total, roundings=True)
        if (reduction := self._graph.maker(total.var, "reduce_sum")) is None:
            step = self._graph.maker(total.var)
            raise NotNormError(f"{step.primitive.name if step else 'an argument'} stands where a mean should")
        terms, axes = reduction.invars[0], reduction.params["axes"]
        features = tuple(sorted(set(self.x.spanned) - set(total.spanned)))
        sizes = [size for axis, size in enumerate(terms.aval.shape) if axis in axes and size != 1]
        if not sizes or sizes != [self._sizes[label] for label in features]:
            raise NotNormError("a sum is not spread back over the axes that it was taken over")
        if self.features not in ((), features):
            raise NotNormError("the mean and the variance are over different axes")
        if not isinstance(count := math.prod(sizes), int):
            raise NotNormError(f"the rows have the symbolic length {count}")
        if not math.isclose(divisor, count, rel_tol=_TOLERANCE):
            raise NotNormError(f"a sum of {count} values is divided by {divisor:g}")
        self.features, kept, summed = features, iter(total.labels), iter(features)
        labels = [
            next(kept) if axis not in axes else None if size == 1 else next(summed)
            for axis, size in enumerate(terms.aval.shape)
        ]
        return total.through(reduction, terms, labels)


def _divided(graph: Graph, term: Term) -> tuple[Term, float]:
    """As something over a constant."""
    if (pair := inputs(graph, term, "div")) and (divisor := constant(graph, pair[1].var)):
        return pair[0], divisor
    if (scaled := beside_constant(graph, term, "mul")) and scaled[1]:
        return scaled[0], 1 / scaled[1]
    return term, 1


def unclamped(graph: Graph, term: Term) -> Term:
    """Before the guards that change no true variance: a floor of 0, and `jnp.var`'s test of its divisor."""
    if (floored := beside_constant(graph, term, "max")) and floored[1] == 0:
        term = floored[0]
    if len(cases := inputs(graph, term, "select_n")) == 3 and constant(graph, cases[0].var) == 1:
        term = cases[2]
    return term


def follows_sum(graph: Graph, term: Term, reach: int = 5) -> bool:
    """Whether a few steps of arithmetic lead back to a sum. Other roots, such as Adam's, are no near miss."""
    if graph.maker(unviewed(graph, term, roundings=True).var, "reduce_sum"):
        return True
    steps = ("add", "sub", "mul", "div", "max", "select_n", "psum", "psum_invariant", "stop_gradient")
    found = inputs(graph, term, *steps) if reach else []
    varying = [each for each in found if constant(graph, each.var) is None]
    return any(follows_sum(graph, each, reach - 1) for each in varying[:1])
