"""Chooses the size of a block, and runs a function over all the blocks in loops of fixed length."""

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes
from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.ops.tiled.work import Rowwise, positions_of


class _Appetite(NamedTuple):
    least_elements: int  # Of the large value. Fewer would not pay for a turn of the loop.
    # Each block reads the weights, and adds to their gradients. So many rows hide that, or else half the
    # product's depth, if that is less.
    rows: int


_OF_A_CPU, _OF_AN_ACCELERATOR = _Appetite(2**20, 256), _Appetite(2**23, 1024)
_FEWEST_SMALL_BLOCKS = 8
# Two blocks save too little to be worth computing twice. One is free, since XLA merges its two runs.
_FEWEST_RECOMPUTED_BLOCKS = 3


def of_blocks(axis: int) -> Hashable:
    """The label of a dimension with one entry for each block along an axis."""
    return ("blocks", axis)


@dataclasses.dataclass(frozen=True)
class BlockPlan:
    sizes: tuple[int, ...]  # Along each axis of rows.
    lengths: tuple[int, ...]  # Of a block. At most one doesn't divide its size.

    @property
    def counts(self) -> list[int]:
        return [-(-size // length) for size, length in zip(self.sizes, self.lengths, strict=True)]


def _dividing(size: int, most: int) -> int:
    """A shorter last block is compiled apart, so a length that is nearly as good and divides is better."""
    count = -(-size // most)
    return next(
        (size // each for each in range(count, count * 3 // 2 + 1) if size % each == 0), -(-size // count)
    )


def tiling_for(work: Rowwise, shapes: Shapes, platform: str, recomputes: bool) -> BlockPlan:
    """Cuts first the axes whose blocks share the least, as heads share no keys."""
    appetite = _OF_A_CPU if platform == "cpu" else _OF_AN_ACCELERATOR
    sizes = tuple(shapes[positions_of(axis)][0] for axis in range(work.axes))
    lengths = list(sizes)
    least = min(appetite.least_elements, work.width * math.prod(sizes) // _FEWEST_SMALL_BLOCKS)

    def shared(axis: int) -> int:
        return max(
            (
                math.prod(
                    size if label is None else lengths[label]
                    for size, label in zip(shapes[name], labels, strict=True)
                )
                for name, labels in work.labelled
                if axis not in labels and name in shapes and None in labels
            ),
            default=0,
        )

    for axis in sorted(range(work.axes), key=lambda axis: (shared(axis), -sizes[axis])):
        wanted = max(least, int(shared(axis) * min(0.5, appetite.rows / work.depth)))
        most = sizes[axis] * wanted // (work.width * math.prod(lengths))
        lengths[axis] = _dividing(sizes[axis], max(most, 1))
        if most:
            break
    tiling = BlockPlan(sizes, tuple(lengths))
    is_too_coarse = recomputes and math.prod(tiling.counts) < _FEWEST_RECOMPUTED_BLOCKS
    return BlockPlan(sizes, sizes) if is_too_coarse else tiling


@dataclasses.dataclass(frozen=True)
class _Place:
    """Of a block, by label."""

    starts: Mapping[Hashable, Any]
    lengths: Mapping[Hashable, int]

    def corner(self, labels: tuple[Hashable, ...]) -> list[Array]:
        return [jnp.asarray(self.starts.get(label, 0), jnp.int32) for label in labels]

    def part(self, array: Array, labels: tuple[Hashable, ...]) -> Array:
        shape = [self.lengths.get(label, size) for label, size in zip(labels, array.shape, strict=True)]
        return array if shape == list(array.shape) else lax.dynamic_slice(array, self.corner(labels), shape)


def _place(tiling: BlockPlan, indices: Mapping[int, Any], lengths: Mapping[int, int]) -> _Place:
    return _Place(
        {axis: index * tiling.lengths[axis] for axis, index in indices.items()}
        | {of_blocks(axis): index for axis, index in indices.items()},
        {**lengths} | {of_blocks(axis): 1 for axis in indices},
    )


def _runs(tiling: BlockPlan) -> list[tuple[dict[int, range], dict[int, int]]]:
    """The indices and the lengths of the whole blocks, and then those of the shorter ones, if any."""
    lengths = dict(enumerate(tiling.lengths))
    whole = {axis: range(size // lengths[axis]) for axis, size in enumerate(tiling.sizes)}
    return [(whole, lengths)] + [
        (whole | {axis: range(len(whole[axis]), len(whole[axis]) + 1)}, lengths | {axis: rest})
        for axis, size in enumerate(tiling.sizes)
        if (rest := size % lengths[axis])
    ]


def in_blocks(
    function: Callable[[Arrays, Arrays], Arrays], tiling: BlockPlan, labels: AxisLabels, operands: Arrays
) -> Arrays:
    """`function` takes a block, and the sums so far of the results that lack an axis, to add its parts to."""
    if tiling.lengths == tiling.sizes:
        return function(operands, {})
    sizes: dict[Hashable, int] = dict(enumerate(tiling.sizes))
    sizes |= {of_blocks(axis): count for axis, count in enumerate(tiling.counts)}
    looped = [axis for axis, count in enumerate(tiling.counts) if count > 1]

    def parts(place: _Place, wholes: Arrays) -> Arrays:
        sums = {name: whole for name, whole in wholes.items() if _is_summed(labels[name], looped)}
        block, sums = (
            {name: place.part(x, labels[name]) for name, x in each.items()} for each in (operands, sums)
        )
        return function(block, sums)

    def with_part(place: _Place, whole: Array, part: Array, own: tuple[Hashable, ...]) -> Array:
        return part if part.shape == whole.shape else lax.dynamic_update_slice(whole, part, place.corner(own))

    def zeros(part: jax.ShapeDtypeStruct, own: tuple[Hashable, ...]) -> Array:
        shape = [sizes.get(label, size) for label, size in zip(own, part.shape, strict=True)]
        return varying_along(jnp.zeros(shape, part.dtype), varying_axes(*operands.values()))

    def run(indices: dict[int, range], lengths: dict[int, int], wholes: Arrays) -> Arrays:
        def turn(wholes: Arrays, turns: dict[int, Array]) -> tuple[Arrays, None]:
            found = parts(place := _place(tiling, turns, lengths), wholes)
            return {name: with_part(place, wholes[name], found[name], labels[name]) for name in found}, None

        grid = jnp.meshgrid(
            *(jnp.arange(r.start, r.stop, dtype=jnp.int32) for r in indices.values()), indexing="ij"
        )
        return lax.scan(turn, wholes, {axis: each.ravel() for axis, each in zip(indices, grid, strict=True)})[
            0
        ]

    runs = _runs(tiling)
    types = jax.eval_shape(lambda: parts(_place(tiling, dict.fromkeys(runs[0][0], 0), runs[0][1]), {}))
    wholes = {name: zeros(part, labels[name]) for name, part in types.items()}
    for indices, lengths in runs:
        wholes = run(indices, lengths, wholes)
    return wholes


def _is_summed(labels: tuple[Hashable, ...], looped: Collection[int]) -> bool:
    return any(axis not in labels and of_blocks(axis) not in labels for axis in looped)
