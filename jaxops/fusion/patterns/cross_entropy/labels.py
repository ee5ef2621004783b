"""Recognises how a program picks each token's label out of the logits: by a gather, or by a one-hot."""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.ir.axes import Axes, Layout, size_of
from jaxops.ir.conditions import Condition, TwoValued, Weights, itself
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.terms import Term


class OutOfRange(enum.Enum):
    """What a label that is no class picks."""

    ZERO = enum.auto()
    NAN = enum.auto()
    NEAREST = enum.auto()
    # As in `logits[rows, labels]`: the gather clamps, but its transpose drops the label.
    NEAREST_WITHOUT_GRADIENT = enum.auto()


class Labels(NamedTuple):
    term: Term  # After whatever the program does to negative ones.
    out_of_range: OutOfRange


def _columns(graph: Graph, var: Var) -> list[Var]:
    if var.aval.shape[-1] == 1:
        return [var]
    eqn = graph.maker(var, "concatenate")
    is_joined = eqn and eqn.params["dimension"] == var.aval.ndim - 1 and len(eqn.invars) == var.aval.shape[-1]
    return list(eqn.invars) if eqn and is_joined else []


def _out_of_range(gather: Equation) -> OutOfRange | None:
    mode, fill = gather.params["mode"], gather.params["fill_value"]
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return OutOfRange.NAN if math.isnan(fill) else OutOfRange.ZERO if fill == 0 else None
    return {
        lax.GatherScatterMode.CLIP: OutOfRange.NEAREST,
        lax.GatherScatterMode.PROMISE_IN_BOUNDS: OutOfRange.NEAREST_WITHOUT_GRADIENT,
    }.get(mode)


def gathered(graph: Graph, gather: Equation, logits: Layout, classes: Axes) -> tuple[Labels, Layout] | None:
    """If it takes one logit of each token, in their order. Also gives its result's layout."""
    numbers, starts = gather.params["dimension_numbers"], gather.invars[1]
    columns = dict(zip(numbers.start_index_map, _columns(graph, starts), strict=False))
    place = next((place for place in columns if logits.dims[place] == classes), None)
    shape, out_of_range = (*starts.aval.shape[:-1], 1), _out_of_range(gather)
    if place is None or not out_of_range or set(gather.params["slice_sizes"]) != {1}:
        return None
    tokens = logits.with_dims(() if dim == classes else dim for dim in logits.dims)
    of_labels, of_result = tokens.reshaped(shape), tokens.reshaped(gather.outvars[0].aval.shape)
    if not (of_labels and of_result):
        return None
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    for axis, coordinates in enumerate(np.indices(tokens.shape).reshape(-1, *shape)):
        found: np.ndarray | int | None
        if axis in batches:
            found = np.indices(shape, sparse=True)[batches[axis]]
        else:
            found = graph.constants.array(columns[axis]) if axis in columns and axis != place else 0
        if found is None or np.any(found != coordinates):
            return None
    return Labels(Term(graph, columns[place], of_labels), out_of_range), of_result


def _compared(condition: Condition, tokens: Axes, classes: Axes) -> Labels | None:
    """If it is that the labels equal 0, 1, 2, ..."""
    if len(condition.terms) != 2 or condition.key is not itself:
        return None
    for labels, counted in (condition.terms, condition.terms[::-1]):
        if jnp.issubdtype(labels.dtype, jnp.integer) and not labels.spans(classes):
            values = counted.source.folded(Layout((tokens, classes)))
            if values is not None and np.array_equal(values, [np.arange(size_of(classes))]):
                return Labels(labels, OutOfRange.ZERO)
    return None


class Targets(NamedTuple):
    """Weights that are `on` at each token's label and `off` elsewhere, times the `rest`."""

    labels: Labels | None
    on: float
    off: float
    rest: Weights


def targets_in(weights: Weights, tokens: Axes, classes: Axes) -> Targets | None:
    """What remains may vary along the classes, but then only that of each label counts."""
    found = Targets(None, 1, 1, weights)
    for choice in (*(TwoValued((each,), 1, 0) for each in weights.conditions), *weights.choices):
        condition, *others = choice.conditions
        if not others and (labels := _compared(condition, tokens, classes)):
            rest = dataclasses.replace(
                weights,
                conditions=tuple(each for each in weights.conditions if TwoValued((each,), 1, 0) != choice),
                choices=tuple(each for each in weights.choices if each is not choice),
            )
            on, off = (choice.on, choice.off) if condition.truth else (choice.off, choice.on)
            found = Targets(labels, on, off, rest)
            break
    of_classes, _ = found.rest.split(classes)
    is_sharded = any(axis.is_sharded for axis in (*tokens, *classes))
    is_at_label = found.off == 0 and not of_classes.spans(tokens) and not is_sharded
    return found if of_classes.is_constant or is_at_label else None
