"""A layer whose logits go only into a softmax cross-entropy, and perhaps an argmax."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.sharding import placed_like, varying_along
from jaxops.fusion.graph import Graph
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.cross_entropy.labels import OutOfRange
from jaxops.fusion.patterns.cross_entropy.region import (
    BEFORE_SOFTMAX,
    Region,
    positions,
    products_under_softmax,
    region_of,
)
from jaxops.fusion.patterns.cross_entropy.tail import Guard, Tail, needed_beside, tail_of, unguarded
from jaxops.fusion.patterns.cross_entropy.values import Argmax, PerToken, Terms
from jaxops.fusion.patterns.linear.dense import dense_layers, merged
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ops.cross_entropy.formulas import COEFFICIENTS, STATISTICS, Head, factors, statistics_for
from jaxops.ops.cross_entropy.loss import is_class
from jaxops.ops.cross_entropy.rule import LogitSums
from jaxops.ops.linear.arguments import make_layer

# Terms whose coefficients cancel to within this, in Python's floats, ignore an offset of the logits.
_CANCELLED = 1e-12


def _coefficients(terms: Terms) -> dict[str, float]:
    """Of the op's `factors`, which are measured from the largest logit. That has no derivative."""
    offsets = terms.lse, terms.picked, terms.mean, terms.largest, terms.stopped
    largest = sum(offsets) if abs(sum(offsets)) > _CANCELLED * max(map(abs, offsets)) else 0
    values = terms.lse, terms.picked, terms.mean, terms.square, largest
    return {name: value for name, value in zip(COEFFICIENTS, values, strict=True) if value}


def _sum(terms: Terms, factors: Arrays) -> Array:
    products = (coefficient * factors[name] for name, coefficient in _coefficients(terms).items())
    return sum(products, jnp.zeros_like(factors["per_lse"]))


def _nan_unless(holds: Array) -> Array:
    """Made from bits. A constant NaN would set off jax.debug_nans, and XLA may fold 0 / 0 into 0."""
    return lax.bitcast_convert_type(jnp.where(holds, np.int32(0), np.float32(np.nan).view(np.int32)), FLOAT32)


@dataclasses.dataclass(frozen=True)
class _Exits:
    """Computes them from the op's `factors`. `frozen` has the same values as `live`, and no derivatives."""

    region: Region
    arrays: Mapping[Var, Array]
    is_valid: Array

    def of(self, var: Var, live: Arrays, frozen: Arrays, guard: Guard = unguarded) -> Array:
        row, out_of_range = self.region.exits[var], self.region.labels.out_of_range
        if isinstance(row, Argmax):
            return live["argmax"].reshape(var.aval.shape).astype(var.aval.dtype)
        value = _sum(row.if_in_range, live)
        if row.at_label is not None and out_of_range is not OutOfRange.NEAREST:
            missed: Any = 0.0
            if out_of_range is OutOfRange.NAN:
                missed = _nan_unless(self.is_valid)
            elif out_of_range is OutOfRange.NEAREST_WITHOUT_GRADIENT:
                missed = _sum(row.at_label, frozen)
            value = jnp.where(self.is_valid, value, _sum(row.terms, live) + missed)
        if row.total:
            _, shape, axes = row.total
            weights = (guard(self.arrays[factor].astype(FLOAT32), False) for factor in row.total.factors)
            value = functools.reduce(jnp.multiply, weights, value.reshape(shape)).sum(axes)
        return placed_like(value.reshape(var.aval.shape), var.aval)


def _coefficient_names(region: Region, exits: Sequence[Var]) -> list[str]:
    """Of the factors that the exits are linear in."""
    rows = [row for var in exits if isinstance(row := region.exits[var], PerToken)]
    sums = [terms for row in rows for terms in (row.if_in_range, row.terms)]
    return [name for name in COEFFICIENTS if any(name in _coefficients(terms) for terms in sums)]


def _shares(scalar: Callable[[Arrays, Guard], Array], zeros: Arrays, names: Sequence[str]) -> Arrays:
    """The coefficient of each token's factors in the scalar, which is linear in them.

    If the scalar is a number where they are 0, then whatever isn't finite is masked on its way there. It is
    replaced, since a derivative would multiply it by 0.
    """
    is_nan = jnp.isnan(scalar(zeros, unguarded)).reshape(())

    def guard(operand: Array, divides: bool) -> Array:
        is_harmless = ~jnp.isnan(operand) & (operand != 0) if divides else jnp.isfinite(operand)
        return jnp.where(is_harmless | is_nan, operand, float(divides))

    return jax.grad(lambda live: scalar(zeros | live, guard).sum())({name: zeros[name] for name in names})


def _op_operands(region: Region, operands: Arrays) -> tuple[Arrays, Array]:
    """And which labels are in range."""
    dense, vocab_size = region.dense, region.dense.layout.features[0]
    inputs = {"x": region.place.moved(merged(operands["x"], dense.x_axes)), **dense.flattened(operands)}
    if "bias" in operands:
        inputs["bias"] = operands["bias"].ravel()
    labels = region.labels.place.moved(operands["labels"]).reshape(region.place.tokens)
    is_valid = is_class(labels, vocab_size)
    other: Any = np.int32(-1)
    if region.labels.out_of_range in (OutOfRange.NEAREST, OutOfRange.NEAREST_WITHOUT_GRADIENT):
        other = jnp.where(labels < 0, np.int32(0), np.int32(vocab_size - 1))
    return inputs | {"labels": jnp.where(is_valid, labels.astype(np.int32), other)}, is_valid


def _run(
    region: Region,
    tail: Tail | None,
    needed: list[Var],
    others: list[Var],
    autocast: Autocast,
    operands: Arrays,
) -> Arrays:
    inputs, is_valid = _op_operands(region, operands)
    arrays = {var: operands[f"other{index}"] for index, var in enumerate(others)}
    exits, measured = _Exits(region, arrays, is_valid), list(needed)
    # A clamped label has a value but no derivative, which the op's sum can't give.
    clamps = region.labels.out_of_range is OutOfRange.NEAREST_WITHOUT_GRADIENT
    if tail:
        # Each device has shares of its own, wherever the scalar varies.
        zero = varying_along(
            jnp.zeros_like(inputs["x"], FLOAT32).sum(-1), tail.scalar.aval.manual_axis_type.varying
        )
        zeros = dict.fromkeys(COEFFICIENTS, zero)

        def scalar(live: Arrays, guard: Guard, frozen: Arrays = zeros) -> Array:
            return tail.evaluate(
                arrays | {var: exits.of(var, live, frozen, guard) for var in tail.exits}, guard
            )

        inputs |= _shares(scalar, zeros, _coefficient_names(region, tail.exits) or ["per_lse"])
        measured += tail.exits * clamps

    names = statistics_for(_coefficient_names(region, measured)) if measured else set()
    names |= {"argmax" for var in measured if isinstance(region.exits[var], Argmax)}
    dense = region.dense
    precision = dense.product.params["precision"] or lax.Precision.DEFAULT
    layer = make_layer(autocast.operand_dtype(dense.product), precision, transpose_w=dense.transpose_w)
    op = LogitSums(
        head=Head(layer, region.head.scale, region.head.cap),
        results=tuple(name for name in STATISTICS if name in names) + ("out",) * bool(tail),
        summed_axes=len(region.place.tokens),
    )
    live = autocast.apply(op, inputs)
    if measured:
        live |= factors(live)
    frozen = {name: lax.stop_gradient(each) for name, each in live.items()}

    # Only dead steps take an exit that isn't needed.
    results = {var: jnp.zeros(var.aval.shape, var.aval.dtype) for var in region.exits}
    results |= {var: exits.of(var, live, frozen) for var in needed}
    if tail:
        results[tail.scalar] = live["out"] + scalar(zeros, unguarded, frozen if clamps else zeros)
    return {
        f"out{index}": result if autocast.casts else result.astype(var.aval.dtype)
        for index, (var, result) in enumerate(results.items())
    }


def _match(graph: Graph, region: Region, tail: Tail | None) -> Match:
    totals = [row.total for row in region.exits.values() if isinstance(row, PerToken) and row.total]
    others = list(
        dict.fromkeys([*(var for total in totals for var in total.factors), *(tail.operands if tail else ())])
    )
    operands = {"x": region.dense.x, "w": region.dense.w, "labels": region.labels.var}
    if region.head.bias is not None:
        operands["bias"] = region.head.bias
    results = dict.fromkeys([*region.exits, *([tail.scalar] if tail else [])])
    needed = needed_beside(graph, region, tail) if tail else list(region.exits)
    return Match(
        steps=region.steps + (tail.steps[-1:] if tail else []),
        operands=operands | {f"other{index}": var for index, var in enumerate(others)},
        results={f"out{index}": var for index, var in enumerate(results)},
        run=functools.partial(_run, region, tail, needed, others),
        absorbs=("linear_cross_entropy",),
        is_optional=tail is not None,
        skips_rounding=region.rounds_logits,
        follows_requests=True,
        bias=region.head.bias is not None,
    )


def _find(graph: Graph, product: Equation) -> Iterator[Match | Miss]:
    """It starts from the product, since the logits' users have no one end."""
    if product not in graph.analysis(products_under_softmax):
        return
    layers = graph.analysis(dense_layers).get(product.outvars[0], ())
    outcomes = [region_of(graph, dense) for dense in layers if len(dense.layout.features) == 1]
    for region in (each for each in outcomes if isinstance(each, Region)):
        if tail := tail_of(graph, region):
            yield _match(graph, region, tail)
        yield _match(graph, region, None)
    # With the wrong axis as the vocabulary, a reading fails sooner.
    misses = [each for each in outcomes if isinstance(each, Miss)]
    if misses and len(misses) == len(outcomes):
        yield max(
            misses,
            key=lambda miss: (not miss.why.endswith(BEFORE_SOFTMAX), graph.analysis(positions)[miss.at]),
        )


# Some versions of JAX give it a custom rule.
PATTERN = Pattern("linear_cross_entropy", _find, (functools.partial(jax.nn.logsumexp, axis=-1),))
