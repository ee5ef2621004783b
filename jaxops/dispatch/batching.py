"""`vmap` for ops and stages alike: fold the batch into their rows if they can take it, or else map them."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from jaxops.backends.shards import AxisLabels
from jaxops.backends.stage import Arrays, Avals, Batchable

# One entry for each vmap that didn't fold, outermost first: the operands that it maps, along axis 0.
Maps = tuple[frozenset[str], ...]
ArraysFunction = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Batched:
    operands: list[Array]
    maps: Maps
    result_axes: list[int]


def depth(maps: Maps, name: str) -> int:
    """How many leading axes of an operand belong to the maps."""
    return sum(name in mapped for mapped in maps)


def batch(
    item: Batchable,
    names: Sequence[str],
    maps: Maps,
    axis_data: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    widen: Callable[[Array], Array] = lambda operand: operand,
) -> Batched:
    """`widen` is applied to each operand that the examples share, unless the kernel sums over them itself."""
    mapped = frozenset(name for name, axis in zip(names, axes, strict=True) if axis is not None)
    named = list(zip(names, operands, axes, strict=True))
    if any(item.batch_axis(name) is None for name in (*mapped, *item.results)):
        moved = [
            widen(operand) if axis is None else jnp.moveaxis(operand, axis, 0) for _, operand, axis in named
        ]
        return Batched(moved, (mapped, *maps), [0] * len(item.results))

    def fold(name: str, operand: Array, axis: int | None) -> Array:
        target = item.batch_axis(name)
        if target is None:
            return operand
        target += depth(maps, name)
        if axis is None and item.broadcasts(name):
            return jnp.expand_dims(operand, target)
        if axis is None:
            return batching.broadcast(widen(operand), axis_data.size, target, axis_data.explicit_mesh_axis)
        return jnp.moveaxis(operand, axis, target)

    result_axes = [len(maps) + (item.batch_axis(name) or 0) for name in item.results]
    return Batched([fold(*entry) for entry in named], maps, result_axes)


def one_example(operands: Avals, maps: Maps) -> Avals:
    return {
        name: jax.ShapeDtypeStruct(operand.shape[depth(maps, name) :], operand.dtype)
        for name, operand in operands.items()
    }


def mapped_labels(labels: AxisLabels, maps: Maps, operands: Collection[str]) -> AxisLabels:
    """Adds the maps' axes to the labels of one example. Each result has them all."""

    def of_maps(name: str) -> tuple[Hashable, ...]:
        return tuple(("map", i) for i, mapped in enumerate(maps) if name in mapped or name not in operands)

    return {name: of_maps(name) + axes for name, axes in labels.items()}


def vectorised(function: ArraysFunction, maps: Maps, operands: Arrays) -> Arrays:
    if not maps:
        return function(operands)
    axes = {name: 0 if name in maps[0] else None for name in operands}
    return jax.vmap(lambda example: vectorised(function, maps[1:], example), (axes,))(operands)


def looped(function: ArraysFunction, maps: Maps, operands: Arrays) -> Arrays:
    if not maps:
        return function(operands)
    mapped = {name: operand for name, operand in operands.items() if name in maps[0]}
    return lax.map(lambda example: looped(function, maps[1:], operands | example), mapped)
