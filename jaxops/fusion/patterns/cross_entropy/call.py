"""Runs a matched loss, and computes what the rest of the program takes from the op's statistics."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.sharding import placed_like, varying_along
from jaxops.fusion.pattern import Autocast
from jaxops.fusion.patterns.cross_entropy.head import Logits
from jaxops.fusion.patterns.cross_entropy.labels import OutOfRange
from jaxops.fusion.patterns.cross_entropy.region import Region, parts_of
from jaxops.fusion.patterns.cross_entropy.steps import ARGMAX, MEAN, PICKED, SQUARE, Total
from jaxops.fusion.patterns.cross_entropy.tail import Guard, Tail, unguarded
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import Layout, size_of
from jaxops.ir.jaxprs import Var
from jaxops.ir.softmax.reader import LARGEST, LSE, STOPPED_LARGEST, Combination
from jaxops.ir.terms import Bindings
from jaxops.ops.cross_entropy.formulas import COEFFICIENTS, STATISTICS, factors, statistics_for
from jaxops.ops.cross_entropy.loss import is_class
from jaxops.ops.cross_entropy.rule import LogitSums

# Terms whose coefficients cancel to within this, in Python's floats, ignore an offset of the logits.
_CANCELLED = 1e-12


def _coefficients(terms: Combination) -> dict[str, float]:
    """Of the op's `factors`, which are measured from the largest logit. That has no derivative."""
    offsets = [terms.get(key, 0) for key in (LSE, PICKED, MEAN, LARGEST, STOPPED_LARGEST)]
    largest = sum(offsets) if abs(sum(offsets)) > _CANCELLED * max(map(abs, offsets)) else 0
    values = *offsets[:3], terms.get(SQUARE, 0), largest
    return {name: value for name, value in zip(COEFFICIENTS, values, strict=True) if value}


def _sum(terms: Combination, factors: Arrays) -> Array:
    products = (coefficient * factors[name] for name, coefficient in _coefficients(terms).items())
    return sum(products, jnp.zeros_like(factors["per_lse"]))


def _nan_unless(holds: Array) -> Array:
    """Made from bits. A constant NaN would set off jax.debug_nans, and XLA may fold 0 / 0 into 0."""
    return lax.bitcast_convert_type(jnp.where(holds, np.int32(0), np.float32(np.nan).view(np.int32)), FLOAT32)


@dataclasses.dataclass(frozen=True)
class _Exits:
    """Computes them from the op's `factors`. `frozen` has the same values as `live`, and no derivatives."""

    region: Region
    known: Bindings
    labels: Array
    is_valid: Array

    def of(self, var: Var, live: Arrays, frozen: Arrays, guard: Guard = unguarded) -> Array:
        row, tokens, out_of_range = (
            self.region.exits[var],
            self.region.tokens,
            self.region.labels.out_of_range,
        )
        if ARGMAX in row.terms:
            return arranged(live["argmax"], tokens, row.layout).astype(var.aval.dtype)
        always, at_label = parts_of(row.terms)
        value = _sum(always.plus(at_label), live)
        if at_label and out_of_range is not OutOfRange.NEAREST:
            missed: Any = 0.0
            if out_of_range is OutOfRange.NAN:
                missed = _nan_unless(self.is_valid)
            elif out_of_range is OutOfRange.NEAREST_WITHOUT_GRADIENT:
                missed = _sum(at_label, frozen)
            value = jnp.where(self.is_valid, value, _sum(always, live) + missed)
        if isinstance(row, Total):
            value, tokens = self._weighted_and_summed(value, row, guard)
        return placed_like(arranged(value, tokens, row.layout), var.aval)

    def _weighted_and_summed(self, value: Array, row: Total, guard: Guard) -> tuple[Array, Layout]:
        classes = row.tokens.with_dims([self.region.reader.keys])
        of_classes, of_tokens = row.weights.split(classes.axes)
        if not of_classes.is_constant:
            weights = of_classes.applied(jnp.ones(classes.shape, FLOAT32), self.known, classes, guard)
            value *= jnp.take(weights, self.labels, mode="clip")
        value = of_tokens.applied(
            arranged(value, self.region.tokens, row.tokens), self.known, row.tokens, guard
        )
        summed = [place for place, dim in enumerate(row.tokens.dims) if dim not in row.layout.dims]
        return value.sum(summed), row.tokens.without(summed)


def _coefficient_names(region: Region, exits: Sequence[Var]) -> list[str]:
    """Of the factors that the exits are linear in."""
    parts = [parts_of(region.exits[var].terms) for var in exits]
    sums = [terms for always, at_label in parts for terms in (always.plus(at_label), always)]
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


def _labels(region: Region, known: Bindings) -> tuple[Array, Array]:
    """As the op takes them, and which are in range."""
    vocab_size = size_of(region.reader.keys)
    labels = jnp.broadcast_to(region.labels.term.evaluated(known, region.tokens), region.tokens.shape)
    is_valid = is_class(labels, vocab_size)
    other: Any = np.int32(-1)
    if region.labels.out_of_range in (OutOfRange.NEAREST, OutOfRange.NEAREST_WITHOUT_GRADIENT):
        other = jnp.where(labels < 0, np.int32(0), np.int32(vocab_size - 1))
    return jnp.where(is_valid, labels.astype(np.int32), other), is_valid


def run(
    logits: Logits,
    region: Region,
    tail: Tail | None,
    needed: list[Var],
    known: Bindings,
    autocast: Autocast,
    operands: Arrays,
) -> Arrays:
    head, inputs = logits.for_the_op(autocast, operands, known, region.tokens)
    inputs["labels"], is_valid = _labels(region, known)
    exits, measured = _Exits(region, known, inputs["labels"], is_valid), list(needed)
    arrays = {var: operands[f"other{index}"] for index, var in enumerate(tail.operands if tail else ())}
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
    names |= {"argmax" for var in measured if ARGMAX in region.exits[var].terms}
    op = LogitSums(
        head=head,
        results=tuple(name for name in STATISTICS if name in names) + ("out",) * bool(tail),
        summed_axes=len(region.tokens.dims),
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
