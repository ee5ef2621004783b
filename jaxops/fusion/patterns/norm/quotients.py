"""Reads the steps that end at a variable as `x / sqrt(variance + epsilon) * scale + bias`, in any order."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.patterns.norm.moments import Moments, NotNormError, follows_sum, unclamped
from jaxops.fusion.patterns.norm.terms import (
    Term,
    beside_constant,
    constant,
    inputs,
    is_rounding,
    raised,
    unviewed,
)
from jaxops.ir.jaxprs import Equation, Var


@dataclasses.dataclass(frozen=True)
class Quotient:
    """`numerator / sqrt(radicand) * scale + bias`, of which nothing has been checked yet."""

    numerator: Term
    radicand: Term
    scale: Term | None = None
    bias: Term | None = None
    epsilon_is_outside: bool = False


@dataclasses.dataclass(frozen=True)
class Normalised:
    x: Term
    features: tuple[int, ...]
    epsilon: float
    steps: frozenset[Equation]


@dataclasses.dataclass(frozen=True)
class Affine:
    vectors: dict[str, Var]  # The scale and the bias, if it has them.
    offset: float  # Added to the scale.
    rounds_offset: bool  # Whether the program adds it in 16 bits.


def _under_root(graph: Graph, term: Term, is_divisor: bool) -> tuple[Term, bool] | None:
    """If it divides by a root: the radicand, and whether a constant was added to the root."""
    if not is_divisor:
        if radicand := raised(graph, term, -0.5):
            return radicand, False
        return (divisor := raised(graph, term, -1)) and _under_root(graph, divisor, True)
    padded = beside_constant(graph, term, "add")
    return (radicand := raised(graph, padded[0] if padded else term, 0.5)) and (radicand, bool(padded))


def _roots(graph: Graph, term: Term, depth: int) -> Iterator[tuple[tuple[Term, bool], list[Term]]]:
    """Each root that a product divides by, with the other factors."""
    pair = inputs(graph, term, "mul", "div") if depth else []
    is_division = bool(pair) and pair[0].steps[-1].primitive.name == "div"
    for side, factor in enumerate(pair):
        if root := _under_root(graph, factor, is_division and side == 1):
            if not is_division or side == 1:
                yield root, [pair[1 - side]]
        elif not is_division:
            yield from ((root, [*rest, pair[1 - side]]) for root, rest in _roots(graph, factor, depth - 1))


def _products(graph: Graph, term: Term) -> Iterator[Quotient]:
    for (radicand, is_outside), factors in _roots(graph, term, 2):
        if len(factors) == 1:
            yield Quotient(factors[0], radicand, epsilon_is_outside=is_outside)
            factors = inputs(graph, factors[0], "mul")
        for numerator, scale in itertools.permutations(factors, 2):
            yield Quotient(numerator, radicand, scale, epsilon_is_outside=is_outside)


def quotients(graph: Graph, out: Term) -> list[Quotient]:
    """The readings whose numerator has every axis of the result, and whose root, of a sum, has fewer."""
    found = list(_products(graph, out))
    for scaled, bias in itertools.permutations(inputs(graph, out, "add"), 2):
        found += [dataclasses.replace(each, bias=bias) for each in _products(graph, scaled)]
    return [
        each
        for each in found
        if set(each.radicand.spanned) < set(each.numerator.spanned) == set(out.spanned)
        and follows_sum(graph, each.radicand)
    ]


def uncentred(graph: Graph, numerator: Term) -> Term:
    """Flax's RMSNorm takes away a mean of zero."""
    pair = inputs(graph, numerator, "sub")
    is_whole = pair and set(pair[0].spanned) == set(numerator.spanned)
    return pair[0] if is_whole and constant(graph, pair[1].var) == 0 else numerator


def centring(graph: Graph, numerator: Term) -> list[Term]:
    """x and its mean, if the numerator looks like their difference."""
    pair = inputs(graph, numerator, "sub")
    is_whole = pair and set(pair[0].spanned) == set(numerator.spanned)
    return pair if is_whole and follows_sum(graph, pair[1]) else []


def normalised(graph: Graph, quotient: Quotient, centres: bool) -> Normalised:
    """Raises UnlikeError if it is no such norm. To centre, its numerator must have a `centring`."""
    if quotient.epsilon_is_outside:
        raise NotNormError("epsilon is added after the square root, not under it")
    variance, epsilon = beside_constant(graph, quotient.radicand, "add") or (quotient.radicand, 0.0)
    if inputs(graph, variance, "add") or not 0 <= epsilon < math.inf:
        raise NotNormError("epsilon is not one constant, 0 or more")
    x, *mean = centring(graph, quotient.numerator) if centres else [uncentred(graph, quotient.numerator)]
    moments = Moments(graph, x)
    if centres:
        moments.mean(*mean)
        moments.variance(variance)
    else:
        moments.mean_square(unclamped(graph, variance))
    return Normalised(x, moments.features, epsilon, frozenset(moments.steps.union(x.steps)))


def _vector(graph: Graph, name: str, term: Term, features: tuple[int, ...]) -> Var:
    """Before its broadcasts, but not before a reshape or a transpose, which may end another pattern."""
    term = unviewed(graph, term, views=("broadcast_in_dim", "convert_element_type", "pvary"))
    if term.spanned != features or not fits_our_ops(term.var):
        raise NotNormError(f"its {name} is {term.var.aval.str_short()}, not one float for each feature")
    return term.var


def affine(graph: Graph, quotient: Quotient, features: tuple[int, ...]) -> Affine:
    terms, offset, rounds_offset = {"scale": quotient.scale, "bias": quotient.bias}, 0.0, False
    if quotient.scale and (shifted := beside_constant(graph, quotient.scale, "add")):
        skipped = shifted[0].steps[len(quotient.scale.steps) :]
        if math.isfinite(shifted[1]) and not any(
            is_rounding(step) or graph.why_kept(step) for step in skipped
        ):
            (terms["scale"], offset), rounds_offset = shifted, shifted[0].var.aval.dtype != FLOAT32
    vectors = {name: _vector(graph, name, term, features) for name, term in terms.items() if term}
    return Affine(vectors, offset, rounds_offset)
