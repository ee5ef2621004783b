"""Brings a NumPy or JAX array from one layout into another."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.ir.axes import (
    Axes,
    Axis,
    Layout,
    Slice,
    Whole,
    covered,
    merged,
    rising,
    share_digits,
    size_of,
    spanning,
)


def refined(*layouts: Layout) -> list[Layout] | None:
    """With their axes split until any two are the same or apart. None for, say, 2 by 3 beside 3 by 2."""
    digits: dict[Any, set[Axis]] = {}
    for axis in (axis for layout in layouts for axis in layout.axes):
        digits.setdefault(axis.origin, set()).add(axis)
    parts: dict[Axis, Axes] = {}
    for origin, axes in digits.items():
        if len(axes) == 1:
            continue
        ends = sorted({end for axis in axes for end in (axis.stride, axis.stride * axis.size)}, key=rising)
        if any(high % low != 0 for low, high in itertools.pairwise(ends)):
            return None
        for axis in axes:
            own = ends[ends.index(axis.stride) : ends.index(axis.stride * axis.size) + 1]
            parts[axis] = tuple(Axis(origin, high // low, low) for low, high in itertools.pairwise(own))[::-1]
    return [
        layout.with_dims(
            tuple(part for axis in dim for part in parts.get(axis, (axis,))) for dim in layout.dims
        )
        for layout in layouts
    ]


def _moved(array: Any, layout: Layout, target: Layout) -> Any:
    if layout.dims == target.dims:
        return array
    # A dimension that stays as it is isn't split, which an Explicit mesh might refuse.
    kept = {
        dim: spanning(Whole(dim, size_of(dim)), size_of(dim)) for dim in layout.dims if dim in target.dims
    }
    pair = refined(*(each.with_dims(kept.get(dim, dim) for dim in each.dims) for each in (layout, target)))
    if pair is None:
        wholes = Layout(tuple((axis,) for axis in covered(target.axes)))
        array = _moved(array, layout, wholes)
        dims = (dim if size != 1 else () for dim, size in zip(wholes.dims, array.shape, strict=True))
        return _moved(array, wholes.with_dims(dims), target)
    own = pair[0].axes
    filled = target.with_dims(dim if any(axis in own for axis in dim) else () for dim in pair[1].dims)
    if own != filled.axes or any(axis.is_sharded for axis in layout.axes):
        order = [own.index(axis) for axis in filled.axes if axis in own]
        array = array.reshape([axis.size for axis in own]).transpose(order)
    if len(filled.axes) > len(own):
        numpy = array.__array_namespace__()
        array = numpy.expand_dims(
            array, axis=tuple(i for i, axis in enumerate(filled.axes) if axis not in own)
        )
        array = numpy.broadcast_to(array, [axis.size for axis in filled.axes])
    return array.reshape(filled.shape)


def _sliced(array: Any, layout: Layout, old: Axes, part: Slice, new: Axes) -> tuple[Any, Layout]:
    if old not in layout.dims:
        others = (refined(layout, Layout((old,))) or [layout])[0].axes
        gathered = Layout((*((axis,) for axis in others if not share_digits([axis], old)), old))
        array, layout = _moved(array, layout, gathered), gathered
    place = layout.dims.index(old)
    cut = slice(part.start, part.start + (size_of(new) - 1) * part.step + 1, part.step)
    return array[(*[slice(None)] * place, cut)], layout.with_dims(
        new if dim == old else dim for dim in layout.dims
    )


def _slices(origins: Sequence[Any]) -> Iterator[Slice]:
    """Each after those that it is a part of."""
    for origin in origins:
        if isinstance(origin, Slice):
            yield from _slices([axis.origin for axis in origin.of])
            yield origin


def arranged(array: Any, layout: Layout, target: Layout) -> Any:
    """A dimension has the size 1 if the array has none of its axes. Otherwise it is filled."""
    layout, target = (each.with_dims(map(merged, each.dims)) for each in (layout, target))
    for part in reversed(list(_slices([axis.origin for axis in layout.axes]))):
        if part.name is not None and share_digits(whole := spanning(part, part.size), layout.axes):
            array, layout = _sliced(array, layout, whole, part, part.of)
    for part in _slices([*(axis.origin for axis in target.axes), *target.picks]):
        if share_digits(part.of, layout.axes):
            array, layout = _sliced(array, layout, part.of, part, spanning(part, part.size))
    return _moved(array, layout, target)
