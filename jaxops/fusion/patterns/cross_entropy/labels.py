"""Recognises how a program picks each token's label out of the logits: by a gather, or by a one-hot."""

import dataclasses
import enum
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.fusion.constants import indices, number
from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.cross_entropy.layout import MOVES, TokenLayout
from jaxops.ir.jaxprs import Equation, Var

_DEEPEST = 12


class OutOfRange(enum.Enum):
    """What a label that is no class picks."""

    ZERO = enum.auto()
    NAN = enum.auto()
    NEAREST = enum.auto()
    # As in `logits[rows, labels]`: the gather clamps, but its transpose drops the label.
    NEAREST_WITHOUT_GRADIENT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Labels:
    var: Var  # After whatever the program does to negative ones.
    place: TokenLayout  # What brings them into the order of the logits' tokens.
    out_of_range: OutOfRange

    def are(self, other: "Labels") -> bool:
        return (self.var, self.out_of_range) == (other.var, other.out_of_range) and self.place.lists(
            other.place
        )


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


def gathered(graph: Graph, gather: Equation, logits: TokenLayout) -> Labels | None:
    """If it takes one logit of each token, in their order."""
    numbers, starts = gather.params["dimension_numbers"], gather.invars[1]
    columns = dict(zip(numbers.start_index_map, _columns(graph, starts), strict=False))
    shape, out_of_range = (*starts.aval.shape[:-1], 1), _out_of_range(gather)
    is_one_each = set(gather.params["slice_sizes"]) == {1} and math.prod(shape) == logits.ids.size
    if not (is_one_each and out_of_range and logits.axis in columns):
        return None
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    wanted = np.indices(logits.ids.shape).reshape(-1, *shape)
    for axis, coordinates in enumerate(wanted):
        found: np.ndarray | int | None
        if axis in batches:
            found = np.indices(shape, sparse=True)[batches[axis]]
        else:
            found = indices(graph, columns[axis]) if axis in columns and axis != logits.axis else 0
        if found is None or np.any(found != coordinates):
            return None
    return Labels(columns[logits.axis], TokenLayout.of(shape), out_of_range)


@dataclasses.dataclass(frozen=True)
class Targets:
    """`on` at each token's label, and `off` elsewhere."""

    labels: Labels
    on: float = 1
    off: float = 0

    def mapped(self, factor: float, term: float = 0) -> "Targets":
        return Targets(self.labels, factor * self.on + term, factor * self.off + term)


def _compared(graph: Graph, eq: Equation) -> Targets | None:
    shape = eq.outvars[0].aval.shape
    for labels, classes in (eq.invars, eq.invars[::-1]):
        counted = indices(graph, classes)
        if counted is None or counted.size < 2 or not jnp.issubdtype(labels.aval.dtype, jnp.integer):
            continue
        axis, place = int(np.argmax(counted.shape)), TokenLayout.of(labels.aval.shape)
        if broadcast := graph.skippable(graph.unvaried(labels), "broadcast_in_dim"):
            labels = broadcast.invars[0]
            place = TokenLayout.of(labels.aval.shape).after(graph, broadcast) or place
        is_each_token = place.ids.shape == (*shape[:axis], 1, *shape[axis + 1 :])
        if is_each_token and np.array_equal(counted.ravel(), np.arange(shape[axis])):
            return Targets(Labels(labels, dataclasses.replace(place, axis=axis), OutOfRange.ZERO))
    return None


def _with_number(name: str, targets: Targets, value: float, is_first: bool) -> Targets | None:
    if name == "mul":
        return targets.mapped(value)
    if name == "div":
        return targets.mapped(1 / value) if is_first and value else None
    if name == "add":
        return targets.mapped(1, value)
    return targets.mapped(1, -value) if is_first else targets.mapped(-1, value)


def one_hot(graph: Graph, var: Var, depth: int = _DEEPEST) -> Targets | None:
    """A comparison of labels with 0, 1, 2, ..., and then any moves and arithmetic with numbers."""
    if not depth or (eqn := graph.skippable(var)) is None:
        return None
    name = eqn.primitive.name
    if name == "eq":
        return _compared(graph, eqn)
    if name in ("add", "sub", "mul", "div") and jnp.issubdtype(var.aval.dtype, jnp.floating):
        for side in (0, 1):
            if (value := number(graph, eqn.invars[1 - side])) is not None and math.isfinite(value):
                found = one_hot(graph, eqn.invars[side], depth - 1)
                return found and _with_number(name, found, value, side == 0)
        return None
    if name not in ("convert_element_type", "neg", "pvary", "select_n", *MOVES):
        return None
    if (found := one_hot(graph, eqn.invars[0], depth - 1)) is None:
        return None
    if name in MOVES:
        if (place := found.labels.place.after(graph, eqn)) is None:
            return None
        return dataclasses.replace(found, labels=dataclasses.replace(found.labels, place=place))
    if name == "select_n":
        cases = [number(graph, case) for case in eqn.invars[1:]]
        if len(cases) != 2 or cases[0] is None or cases[1] is None or (found.on, found.off) != (1, 0):
            return None
        return Targets(found.labels, cases[1], cases[0])
    on, off = np.array([found.on, found.off]) * (-1 if name == "neg" else 1)
    if name == "neg" and not jnp.issubdtype(var.aval.dtype, jnp.floating):
        return None
    return Targets(found.labels, *(float(np.asarray(each).astype(var.aval.dtype)) for each in (on, off)))
