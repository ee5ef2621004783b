"""Keeps track of which axis is which, from step to step.

Names are given where a reading starts. They can't be a program's own: queries and keys share their source.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxops.ir.jaxprs import Equation, Var

# They hold the values of their one input, and no others. Those that copy do so along new axes.
VIEWS = ("broadcast_in_dim", "pvary", "reshape", "squeeze", "tile", "transpose")
MOVES = (*VIEWS, "slice")


class Whole(NamedTuple):
    """A dimension, as it was when it was named."""

    name: Hashable
    size: Any
    is_sharded: bool = False


class Slice(NamedTuple):
    """A part of the axes `of`. If it has a `name`, they are that part of it instead."""

    of: "Axes"
    start: int
    step: int
    size: int
    name: Hashable = None


class Axis(NamedTuple):
    """One digit of its origin's index: `index // stride % size`. A broadcast has no origin."""

    origin: Whole | Slice | None
    size: Any
    stride: Any = 1

    @property
    def is_sharded(self) -> bool:
        origin = self.origin
        if origin is None or self.stride * self.size != origin.size:
            return False
        return origin.is_sharded if isinstance(origin, Whole) else any(each.is_sharded for each in origin.of)


Axes = tuple[Axis, ...]  # The major one first. None has the size 1.


def spanning(origin: Whole | Slice | None, size: Any) -> Axes:
    return () if size == 1 else (Axis(origin, size),)


def size_of(axes: Iterable[Axis]) -> Any:
    return math.prod(axis.size for axis in axes)


def merged(axes: Iterable[Axis]) -> Axes:
    """With neighbouring digits made one, so that equal dimensions compare equal."""
    found: list[Axis] = []
    for axis in axes:
        last = found[-1] if found and found[-1].origin == axis.origin else None
        if last and (axis.origin is None or last.stride == axis.stride * axis.size):
            axis = axis._replace(size=found.pop().size * axis.size)
        found.append(axis)
    return tuple(found)


def rising(size: Any) -> float:
    """A key for sorting, which puts symbolic sizes last."""
    return size if isinstance(size, int) else math.inf


def covered(axes: Iterable[Axis]) -> frozenset[Axis]:
    """The same for any order, and any splitting, of these axes."""
    by_origin: dict[Any, list[Axis]] = {}
    for axis in sorted(axes, key=lambda axis: -rising(axis.stride)):
        by_origin.setdefault(axis.origin, []).append(axis)
    return frozenset(axis for digits in by_origin.values() for axis in merged(digits))


def _unsliced(axes: Iterable[Axis]) -> list[Axis]:
    return [
        each
        for axis in axes
        for each in (_unsliced(axis.origin.of) if isinstance(axis.origin, Slice) else [axis])
    ]


def share_digits(axes: Iterable[Axis], others: Sequence[Axis]) -> bool:
    def is_above(a: Axis, b: Axis) -> bool:
        return a.stride % (b.stride * b.size) == 0

    pairs = ((a, b) for a in axes for b in others if a.origin is not None and a.origin == b.origin)
    return any(a == b or not (is_above(a, b) or is_above(b, a)) for a, b in pairs)


def overlap(axes: Iterable[Axis], others: Iterable[Axis]) -> bool:
    """Whether a step along one may be a step along the other, sliced or not."""
    return share_digits(_unsliced(axes), _unsliced(others))


class Layout(NamedTuple):
    dims: tuple[Axes, ...]
    picks: frozenset[Slice] = frozenset()  # The slices of size 1 that led to it.

    @classmethod
    def of(cls, var: Var, name: Hashable = None) -> "Layout":
        """With new names, unless one is given."""
        name = object() if name is None else name
        sizes = enumerate(zip(var.aval.shape, var.aval.sharding.spec.partitions, strict=True))
        return cls(tuple(spanning(Whole((name, i), size, bool(spec)), size) for i, (size, spec) in sizes))

    @property
    def axes(self) -> Axes:
        return tuple(axis for dim in self.dims for axis in dim)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_of, self.dims))

    @property
    def is_broadcast(self) -> bool:
        return any(axis.origin is None for axis in self.axes)

    @property
    def is_sliced(self) -> bool:
        return bool(self.picks) or any(isinstance(axis.origin, Slice) for axis in self.axes)

    def with_dims(self, dims: Iterable[Axes]) -> "Layout":
        return Layout(tuple(dims), self.picks)

    def along(self, dimensions: Iterable[int]) -> Axes:
        return tuple(axis for dimension in dimensions for axis in self.dims[dimension])

    def without(self, dimensions: Sequence[int]) -> "Layout":
        return self.with_dims(dim for place, dim in enumerate(self.dims) if place not in dimensions)

    def of_input(self, var: Var) -> "Layout":
        """Of an elementwise step, whose result has this layout."""
        return self.with_dims(
            () if size == 1 else dim for size, dim in zip(var.aval.shape, self.dims, strict=False)
        )

    def reshaped(self, shape: Sequence[Any]) -> "Layout | None":
        """None if a dimension would take an uneven part of an axis."""
        rest, dims = list(merged(self.axes)), []
        for size in shape if 0 not in shape else ():
            dim = []
            while size != 1 and rest:
                axis = rest.pop(0)
                if size % axis.size != 0:
                    if axis.size % size != 0:
                        return None
                    rest.insert(0, axis._replace(size=axis.size // size))
                    axis = Axis(axis.origin, size, rest[0].size * axis.stride if axis.origin else 1)
                dim.append(axis)
                size //= axis.size
            dims.append(tuple(dim))
        found = self.with_dims(dims)
        return found if not rest and found.shape == tuple(shape) else None


def _cuts(eqn: Equation) -> list[tuple[Any, Any, Any, Any]] | None:
    """A slice's start, step, old size and new size, along each dimension."""
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    cuts = list(
        zip(eqn.params["start_indices"], eqn.params["strides"] or [1] * len(old), old, new, strict=True)
    )
    is_static = all(isinstance(each, int) for cut in cuts if cut[2] != cut[3] for each in cut[2:])
    return cuts if is_static and 0 not in new else None


def _is_move(eqn: Equation) -> bool:
    """Not if it also reorders. JAX differentiates a broadcast as if its axes were in order."""
    name, params = eqn.primitive.name, eqn.params
    if name == "broadcast_in_dim" and list(places := params["broadcast_dimensions"]) != sorted(places):
        return False
    return (
        name in MOVES
        and len(eqn.invars) == 1
        and not (name == "reshape" and params["dimensions"] is not None)
    )


def after(move: Equation, layout: Layout) -> Layout | None:
    """Of a move's result, given its input's."""
    name, params, shape = move.primitive.name, move.params, move.outvars[0].aval.shape
    if not _is_move(move):
        return None
    if name == "transpose":
        return layout.with_dims(layout.dims[place] for place in params["permutation"])
    if name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], layout.dims, strict=True))
        return layout.with_dims(placed.get(place) or spanning(None, size) for place, size in enumerate(shape))
    if name == "tile":
        pairs = zip(params["reps"], layout.dims, strict=True)
        return layout.with_dims(merged(spanning(None, copies) + dim) for copies, dim in pairs)
    if name != "slice":
        return layout if name == "pvary" else layout.reshaped(shape)
    if (cuts := _cuts(move)) is None:
        return None
    dims, picks = [], set(layout.picks)
    for dim, (start, step, old, new) in zip(layout.dims, cuts, strict=True):
        if old != new and not all(axis.origin for axis in dim):
            return None
        part = None if old == new else Slice(dim, int(start), int(step), new)
        dims.append(spanning(part, new) if part else dim)
        picks.update([part] if part and new == 1 else [])
    return Layout(tuple(dims), frozenset(picks))


def before(move: Equation, layout: Layout) -> Layout | None:
    """Of a move's input, given its result's. It lacks the axes along which the move copies."""
    name, params, source = move.primitive.name, move.params, move.invars[0]
    if not _is_move(move):
        return None
    if name == "transpose":
        return layout.with_dims(layout.dims[params["permutation"].index(i)] for i in range(len(layout.dims)))
    if name == "broadcast_in_dim":
        return layout.with_dims(layout.dims[place] for place in params["broadcast_dimensions"]).of_input(
            source
        )
    if name == "tile":
        sizes = zip(params["reps"], source.aval.shape, strict=True)
        split = layout.reshaped([size for pair in sizes for size in pair])
        return split and split.with_dims(split.dims[1::2])
    if name != "slice":
        return layout if name == "pvary" else layout.reshaped(source.aval.shape)
    if (cuts := _cuts(move)) is None:
        return None
    return layout.with_dims(
        dim if old == new else spanning(Slice(dim, int(start), int(step), old, (move, place)), old)
        for place, (dim, (start, step, old, new)) in enumerate(zip(layout.dims, cuts, strict=True))
    )


def joined(layouts: Sequence[Layout], shape: Sequence[Any]) -> Layout | None:
    """Of an elementwise step's result, given some of its inputs'. None if it lays one axis along another."""
    if len({layout.picks for layout in layouts}) > 1:
        return None
    dims = []
    for place, size in enumerate(shape):
        named = {
            each.dims[place] for each in layouts if each.dims and any(a.origin for a in each.dims[place])
        }
        if len(named) > 1:
            return None
        dims.append(named.pop() if named else spanning(None, size))
    found = layouts[0].with_dims(dims)
    repeats = found not in layouts and any(
        overlap(dim, found.along(range(place))) for place, dim in enumerate(dims)
    )
    return None if repeats else found


def _subscripts(eqn: Equation) -> list[Sequence[Hashable]] | None:
    """For its inputs and its result, as einsum would have them."""
    ranks = [getattr(var.aval, "ndim", 0) for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "dot_general":
        summed, batch = eqn.params["dimension_numbers"]
        shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
        left, right = list(range(ranks[0])), [shared.get(i, ranks[0] + i) for i in range(ranks[1])]
        return [left, right, [*batch[0], *(each for each in left + right if each not in shared.values())]]
    if eqn.primitive.name.startswith(("reduce_", "arg")) and "axes" in eqn.params:
        return [range(ranks[0]), [place for place in range(ranks[0]) if place not in eqn.params["axes"]]]
    shapes = [var.aval.shape for var in eqn.invars if var.aval.shape]
    out = eqn.outvars[0].aval.shape
    is_elementwise = all(
        len(shape) == len(out) and all(size in (1, whole) for size, whole in zip(shape, out, strict=True))
        for shape in shapes
    )
    return [range(rank) for rank in ranks] if is_elementwise else None


def across(eqn: Equation, place: int, layout: Layout, name: Hashable = None) -> Sequence[Layout | None]:
    """Of the inputs and then the result of a step, given the one at `place`. Other axes get new names."""
    variables = (*eqn.invars, *eqn.outvars)
    if _is_move(eqn):
        return [before(eqn, layout), layout] if place else [layout, after(eqn, layout)]
    if (subscripts := _subscripts(eqn)) is None:
        return [None] * len(variables)
    known = {letter: dim for letter, dim in zip(subscripts[place], layout.dims, strict=True) if dim}
    for var, letters in zip(variables, subscripts, strict=True):
        if any(letter not in known for letter in letters):
            named = zip(letters, Layout.of(var, name).dims, strict=True)
            known = {letter: dim for letter, dim in named if dim} | known
    return [
        layout.with_dims(known.get(letter, ()) for letter in letters).of_input(var)
        for var, letters in zip(variables, subscripts, strict=True)
    ]
