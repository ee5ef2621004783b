"""A layer whose logits go only into a softmax cross-entropy, and perhaps an argmax."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import placed_like, varying_along
from jaxops.dtypes import FLOAT32
from jaxops.fusion.graph import Graph
from jaxops.fusion.parts.dense import dense_layers, merged
from jaxops.fusion.parts.logits.labels import OutOfRange
from jaxops.fusion.parts.logits.region import (
    BEFORE_SOFTMAX,
    Region,
    positions,
    products_under_softmax,
    region_of,
)
from jaxops.fusion.parts.logits.tail import Tail, needed_beside, tail_of
from jaxops.fusion.parts.logits.values import Argmax, Row, Terms
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.jaxprs import Equation, Var
from jaxops.ops.cross_entropy.formulas import STATISTICS, Head
from jaxops.ops.cross_entropy.loss import is_class
from jaxops.ops.cross_entropy.rule import LogitSums
from jaxops.ops.linear.arguments import make_layer

# The op's name for each statistic that a loss is linear in.
_NAMES = {"lse": "log_sum", "picked": "picked", "mean": "mean", "square": "square"}


@dataclasses.dataclass(frozen=True)
class _Exits:
    """Computes them from the statistics. `frozen` has the same values as `live`, and no derivatives."""

    region: Region
    arrays: Mapping[Var, Array]
    is_valid: Array

    def _sum(self, terms: Terms, live: Arrays, frozen: Arrays) -> Array:
        # Measured from the largest logit, so that a small loss keeps its digits.
        largest = live["largest"]
        total = (terms.lse + terms.picked + terms.mean) * largest
        if shift := terms.largest + terms.stopped:
            total += shift * frozen["largest"]
        for term, name in _NAMES.items():
            if coefficient := getattr(terms, term):
                total += coefficient * (live[name] - largest if term in ("picked", "mean") else live[name])
        return total

    def of(self, var: Var, live: Arrays, frozen: Arrays) -> Array:
        row, out_of_range = self.region.exits[var], self.region.labels.out_of_range
        if isinstance(row, Argmax):
            return live["argmax"].reshape(var.aval.shape).astype(var.aval.dtype)
        value = self._sum(row.if_in_range, live, frozen)
        if row.at_label is not None and out_of_range is not OutOfRange.NEAREST:
            missed: Any = np.nan if out_of_range is OutOfRange.NAN else 0.0
            if out_of_range is OutOfRange.NEAREST_WITHOUT_GRADIENT:
                missed = self._sum(row.at_label, frozen, frozen)
            value = jnp.where(self.is_valid, value, self._sum(row.terms, live, frozen) + missed)
        if row.total:
            factors, shape, axes = row.total
            weights = (self.arrays[factor].astype(FLOAT32) for factor in factors)
            value = functools.reduce(jnp.multiply, weights, value.reshape(shape)).sum(axes)
        return placed_like(value.reshape(var.aval.shape), var.aval)


def _terms(region: Region, exits: Sequence[Var]) -> list[Terms]:
    rows = [row for var in exits if isinstance(row := region.exits[var], Row)]
    return [terms for row in rows for terms in (row.terms, row.at_label) if terms]


def _statistics(region: Region, exits: Sequence[Var]) -> list[str]:
    """Those that the exits are linear in."""
    return [
        name for term, name in _NAMES.items() if any(getattr(each, term) for each in _terms(region, exits))
    ]


def _needs_frozen(region: Region, tail: Tail) -> bool:
    """Whether a part of the scalar has a value but no derivative, which the op's sum can't give."""
    clamps = region.labels.out_of_range is OutOfRange.NEAREST_WITHOUT_GRADIENT
    return clamps or any(terms.largest + terms.stopped for terms in _terms(region, tail.exits))


def _op_operands(region: Region, operands: Arrays) -> tuple[Arrays, Array]:
    """And which labels are in range."""
    dense, words = region.dense, region.dense.layout.features[0]
    inputs = {"x": region.place.moved(merged(operands["x"], dense.x_axes)), **dense.flattened(operands)}
    if "bias" in operands:
        inputs["bias"] = operands["bias"].ravel()
    labels = region.labels.place.moved(operands["labels"]).reshape(region.place.tokens)
    is_valid = is_class(labels, words)
    other: Any = np.int32(-1)
    if region.labels.out_of_range in (OutOfRange.NEAREST, OutOfRange.NEAREST_WITHOUT_GRADIENT):
        other = jnp.where(labels < 0, np.int32(0), np.int32(words - 1))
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
    if tail:
        varying = frozenset().union(*(var.aval.manual_axis_type.varying for var in tail.exits))
        zero = varying_along(jnp.zeros_like(inputs["x"], FLOAT32).sum(-1), varying)
        zeros = dict.fromkeys(["largest", *_NAMES.values()], zero)

        def scalar(live: Arrays, frozen: Arrays = zeros) -> Array:
            return tail.evaluate(arrays | {var: exits.of(var, zeros | live, frozen) for var in tail.exits})

        shares = jax.grad(lambda live: scalar(live).sum())(
            dict.fromkeys(_statistics(region, tail.exits), zero)
        )
        inputs |= {f"per_{term}": shares[name] for term, name in _NAMES.items() if name in shares}
        measured += tail.exits * _needs_frozen(region, tail)

    names = {"largest", "log_sum", *_statistics(region, measured)} if measured else set()
    names |= {"argmax" for var in measured if isinstance(region.exits[var], Argmax)}
    dense = region.dense
    precision = dense.product.params["precision"] or lax.Precision.DEFAULT
    layer = make_layer(autocast.operand_dtype(dense.product), precision, transpose_w=dense.transpose_w)
    op = LogitSums(
        head=Head(layer, region.head.scale, region.head.cap),
        results=tuple(name for name in STATISTICS if name in names) + ("out",) * bool(tail),
        summed_axes=len(region.place.tokens),
        may_save_gradients=not autocast.is_in_loop,
    )
    live = autocast.apply(op, inputs)
    if measured:
        live["square"] = jnp.square(live["largest"] + live["log_sum"])
    frozen = {name: lax.stop_gradient(each) for name, each in live.items()}

    # Only dead steps take an exit that isn't needed.
    results = {var: jnp.zeros(var.aval.shape, var.aval.dtype) for var in region.exits}
    results |= {var: exits.of(var, live, frozen) for var in needed}
    if tail:
        results[tail.scalar] = live["out"] + scalar({}, frozen if _needs_frozen(region, tail) else zeros)
    return {
        f"out{index}": result if autocast.casts else result.astype(var.aval.dtype)
        for index, (var, result) in enumerate(results.items())
    }


def _match(graph: Graph, region: Region, tail: Tail | None) -> Match:
    totals = [row.total for row in region.exits.values() if isinstance(row, Row) and row.total]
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
