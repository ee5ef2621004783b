"""Keeps track of which axis is which, across transposes, broadcasts and reshapes that merge axes."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.fusion.graph import Graph
from jaxops.ir.jaxprs import Equation, Var

VIEWS = ("broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "tile", "transpose")
_MOST_VIEWS = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """One that a product has. It is longer than 1."""

    size: int
    is_sharded: bool = False


# For each dimension of an array, the axes that are merged in it, the major one first.
ScoreLayout = tuple[tuple[Axis, ...], ...]


class Placed(NamedTuple):
    var: Var
    layout: ScoreLayout

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.layout)


def axes_of(layout: Iterable[tuple[Axis, ...]]) -> tuple[Axis, ...]:
    return tuple(axis for merged in layout for axis in merged)


def shape_of(layout: Iterable[Iterable[Axis]]) -> tuple[int, ...]:
    return tuple(math.prod(axis.size for axis in merged) for merged in layout)


def new_layout(var: Var) -> ScoreLayout:
    sizes = zip(var.aval.shape, var.aval.sharding.spec.partitions, strict=True)
    return tuple(() if size == 1 else (Axis(size, spec is not None),) for size, spec in sizes)


def reshaped(layout: ScoreLayout, shape: Sequence[int]) -> ScoreLayout | None:
    """None if that splits an axis."""
    rest, result = list(axes_of(layout)), []
    for size in shape:
        merged: list[Axis] = []
        while rest and shape_of([merged])[0] < size:
            merged.append(rest.pop(0))
        result.append(tuple(merged))
    return tuple(result) if not rest and shape_of(result) == tuple(shape) else None


def after(view: Equation, layout: ScoreLayout) -> ScoreLayout | None:
    """Of the view's result, unless it broadcasts or splits an axis."""
    if view.primitive.name == "transpose":
        return tuple(layout[axis] for axis in view.params["permutation"])
    return reshaped(layout, view.outvars[0].aval.shape) if _keeps_order(view) else None


def _keeps_order(view: Equation) -> bool:
    name, params = view.primitive.name, view.params
    order = params.get("dimensions" if name == "reshape" else "broadcast_dimensions")
    return len(view.invars) == 1 and (order is None or list(order) == sorted(order))


def input_of(var: Var, layout: ScoreLayout) -> Placed:
    """Of an elementwise step, whose result has this layout."""
    return Placed(
        var, tuple(() if size == 1 else merged for size, merged in zip(var.aval.shape, layout, strict=False))
    )


def before(view: Equation, layout: ScoreLayout) -> Placed | None:
    name, source = view.primitive.name, view.invars[0]
    if name == "transpose":
        return Placed(
            source, tuple(layout[view.params["permutation"].index(axis)] for axis in range(len(layout)))
        )
    if name == "broadcast_in_dim" and len(view.invars) == 1:
        return input_of(source, tuple(layout[axis] for axis in view.params["broadcast_dimensions"]))
    if name == "tile":
        pairs = zip(layout, view.params["reps"], source.aval.shape, strict=True)
        splits = [reshaped((merged,), (copies, size)) for merged, copies, size in pairs]
        return Placed(source, tuple(split[1] for split in splits if split)) if all(splits) else None
    found = reshaped(layout, source.aval.shape) if _keeps_order(view) else None
    return None if found is None else Placed(source, found)


def sources(graph: Graph, placed: Placed) -> Iterator[Placed]:
    """What it is a view of, or a widened copy, and so on back. It comes first itself."""
    current: Placed | None = placed
    for _ in range(_MOST_VIEWS):
        if current is None:
            return
        yield current
        current = current._replace(var=graph.unwidened(current.var))
        view = graph.skippable(current.var, *VIEWS)
        current = view and before(view, current.layout)


def unbroadcast(graph: Graph, placed: Placed) -> Placed:
    """It stops at the last broadcast, since a view before that may be part of another pattern."""
    return min(sources(graph, placed), key=lambda source: len(source.axes))


def arranged(array: Array, layout: ScoreLayout, target: ScoreLayout) -> Array:
    """A dimension has size 1 if the array has none of its axes. If it has some, the others are broadcast."""
    own = axes_of(layout)
    order = [axis for axis in axes_of(target) if axis in own]
    array = lax.transpose(array.reshape([axis.size for axis in own]), [own.index(axis) for axis in order])
    filled = tuple(merged if any(axis in own for axis in merged) else () for merged in target)
    axes = axes_of(filled)
    if len(axes) > len(own):
        array = jnp.expand_dims(array, [place for place, axis in enumerate(axes) if axis not in own])
        array = jnp.broadcast_to(array, [axis.size for axis in axes])
    return array.reshape(shape_of(filled))
