"""For each primitive, the dimensions along which it treats rows apart, and how to give it fewer rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxops.ir import elementwise
from jaxops.ir.jaxprs import Equation
from jaxops.ops.tiled.work import End


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They say where or how to keep a value, which a block leaves to its caller.
PASSING = _names("copy name optimization_barrier pvary reshard sharding_constraint")
_ENDS = {
    "reduce_sum": End.SUM,
    "reduce_max": End.MAX,
    "reduce_or": End.MAX,
    "reduce_min": End.MIN,
    "reduce_and": End.MIN,
}
_REDUCTIONS = _names("argmax argmin reduce_prod reduce_xor") | _ENDS.keys()
# Each works along the dimensions in this parameter, and keeps the rank.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "approx_top_k": "reduction_dimension",
    "rev": "dimensions",
}
_SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
LOOKUPS = _SCATTERS | {"gather"}
KNOWN = (elementwise.PRIMITIVES | PASSING | _REDUCTIONS | LOOKUPS | _ALONG.keys()) | _names("""
    bitcast_convert_type broadcast_in_dim dot_general dynamic_slice dynamic_update_slice iota pad reshape
    slice squeeze stack tile transpose unstack
""")


class Cut(NamedTuple):
    """Where the rows lie in an array. Its dimension `dim` has outer x extent x inner elements."""

    dim: int
    outer: int
    extent: int
    inner: int
    # Where the first row is. It is past 0 if a later slice drops some of this array, and before 0 if an
    # earlier one dropped rows that others need.
    start: int = 0

    def is_exactly(self, rows: int) -> bool:
        return (self.start, self.extent) == (0, rows)

    def has_all(self, rows: int) -> bool:
        return 0 <= self.start <= self.extent - rows

    def is_within(self, rows: int) -> bool:
        return self.extent - rows <= self.start <= 0


class Link(NamedTuple):
    """Dimensions that are one axis, by their arrays' places among the inputs and then the results."""

    dims: dict[int, int]
    end: End | None = None  # If the results lack the axis.


def _shapes(eqn: Equation) -> list[tuple[int, ...]]:
    return [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]


def _others(rank: int, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]


def _aligned(eqn: Equation, dims: Sequence[int]) -> Iterator[Link]:
    """Scalars, and dimensions that are broadcast, have no part in a link."""
    shapes = _shapes(eqn)
    for dim in dims:
        yield Link({place: dim for place, shape in enumerate(shapes) if shape and shape[dim] != 1})


def _of_product(eqn: Equation) -> Iterator[Link]:
    summed, batch = eqn.params["dimension_numbers"]
    yield from (Link({0: left, 1: right}, End.SUM) for left, right in zip(*summed, strict=True))
    kept = [{0: left, 1: right} for left, right in zip(*batch, strict=True)]
    for side, var in enumerate(eqn.invars):
        kept += [{side: dim} for dim in _others(var.aval.ndim, (*summed[side], *batch[side]))]
    yield from (Link(dims | {2: place}) for place, dims in enumerate(kept))


def _of_lookup(eqn: Equation) -> Iterator[Link]:
    """A scatter's updates are laid out like a gather's result, and its result like its operand."""
    numbers, shapes, is_gather = eqn.params["dimension_numbers"], _shapes(eqn), eqn.primitive.name == "gather"
    if is_gather:
        windows, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
        indexed, batches = numbers.start_index_map, numbers.start_indices_batching_dims
    else:
        windows, dropped = numbers.update_window_dims, numbers.inserted_window_dims
        indexed, batches = numbers.scatter_dims_to_operand_dims, numbers.scatter_indices_batching_dims

    def of_operand(dim: int) -> dict[int, int]:
        return {0: dim} if is_gather else {0: dim, 3: dim}

    batched = dict(zip(batches, numbers.operand_batching_dims, strict=True))
    for dim, own in enumerate(_others(len(shapes[2]), windows)):
        if is_gather or dim in batched:
            yield Link({1: dim, 2: own} | (of_operand(batched[dim]) if dim in batched else {}))
    for dim, own in zip(_others(len(shapes[0]), (*dropped, *batched.values())), windows, strict=True):
        if dim not in indexed and shapes[0][dim] == shapes[2][own]:
            yield Link(of_operand(dim) | {2: own})


def _links(eqn: Equation) -> Iterator[Link]:
    name, params, shapes = eqn.primitive.name, eqn.params, _shapes(eqn)
    first, last, count = shapes[0], shapes[-1], len(eqn.invars)
    if name in elementwise.PRIMITIVES:
        yield from _aligned(eqn, range(len(last)))
    elif name in _ALONG:
        along = params.get(_ALONG[name], len(first) - 1)
        dims = along if isinstance(along, Sequence) else [along % len(first)]
        yield from _aligned(eqn, _others(len(first), dims))
    elif name in ("dynamic_slice", "dynamic_update_slice", "slice", "tile"):
        part = shapes[1] if name == "dynamic_update_slice" else last
        yield from _aligned(eqn, [dim for dim, size in enumerate(first) if size == part[dim]])
    elif name == "pad":
        yield from _aligned(eqn, [dim for dim, each in enumerate(params["padding_config"]) if not any(each)])
    elif name == "bitcast_convert_type":
        yield from _aligned(eqn, range(min(len(first), len(last))))
    elif name in _REDUCTIONS or name in ("squeeze", "unstack"):
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        for place, dim in enumerate(_others(len(first), gone)):
            yield Link({0: dim} | dict.fromkeys(range(1, len(shapes)), place))
        yield from (Link({0: dim}, _ENDS[name]) for dim in gone if name in _ENDS)
    elif name == "stack":
        for dim, place in enumerate(_others(len(last), [params["axis"]])):
            yield Link(dict.fromkeys(range(count), dim) | {count: place})
    elif name in ("broadcast_in_dim", "iota"):
        sources = {
            place: dim for dim, place in enumerate(params.get("broadcast_dimensions", ())) if first[dim] != 1
        }
        for place in range(len(last)):
            yield Link({count: place} | ({0: sources[place]} if place in sources else {}))
    elif name == "transpose":
        yield from (Link({0: dim, 1: place}) for place, dim in enumerate(params["permutation"]))
    elif name == "dot_general":
        yield from _of_product(eqn)
    elif name in LOOKUPS:
        yield from _of_lookup(eqn)


def _reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    outer = math.prod(old[: cut.dim]) * cut.outer
    for dim, size in enumerate(new):
        own, rest = divmod(outer, math.prod(new[:dim]))
        if own and not rest and size % (own * cut.extent) == 0:
            return cut._replace(dim=dim, outer=own, inner=size // (own * cut.extent))
    return None


def _sliced(eqn: Equation, place: int, cut: Cut) -> Cut | None:
    """On the other side of a slice that drops some of the rows."""
    strides, size = eqn.params["strides"], _shapes(eqn)[1 - place][cut.dim]
    start = cut.start + eqn.params["start_indices"][cut.dim] * (1 if place else -1)
    fits = cut.outer == cut.inner == 1 and not (strides and strides[cut.dim] != 1)
    return cut._replace(extent=size, start=start) if fits else None


def crossed(eqn: Equation, place: int, cut: Cut, rows: int) -> tuple[dict[int, Cut], End | None] | None:
    """The cuts of a step's arrays, given one. None if the step mixes the rows."""
    name, shapes = eqn.primitive.name, _shapes(eqn)
    if name == "reshape":
        other = None if eqn.params["dimensions"] else _reshaped(cut, shapes[place], shapes[1 - place])
    elif name == "slice" and shapes[0][cut.dim] != shapes[1][cut.dim]:
        other = _sliced(eqn, place, cut)
    else:
        link = next((link for link in _links(eqn) if link.dims.get(place) == cut.dim), None)
        if not link or (link.end and not cut.is_exactly(rows)):
            return None
        return {each: cut._replace(dim=dim) for each, dim in link.dims.items()}, link.end
    return other and ({1 - place: other}, None)


def for_fewer_rows(
    eqn: Equation, cut_dims: Sequence[int], source: Sequence[int], shape: Sequence[int]
) -> dict[str, Any]:
    """The changes to a step's parameters. `cut_dims` and `source` are of its first input."""
    name, params = eqn.primitive.name, eqn.params

    def with_cuts(values: Sequence[int], others: Sequence[int]) -> tuple[int, ...]:
        return tuple(others[dim] if dim in cut_dims else value for dim, value in enumerate(values))

    if name == "slice":
        return {
            "start_indices": with_cuts(params["start_indices"], [0] * len(source)),
            "limit_indices": with_cuts(params["limit_indices"], source),
        }
    if "slice_sizes" in params:
        sizes = params["slice_sizes"]
        return {"slice_sizes": with_cuts(sizes, list(map(min, sizes, source)))}
    return {key: tuple(shape) for key in ("new_sizes", "shape") if key in params}
