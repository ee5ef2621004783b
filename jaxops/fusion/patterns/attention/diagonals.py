"""Finds the arrays whose values follow from how far a key is ahead of a query, such as a causal mask.

It works on one value for each diagonal, so its time is in proportion to the length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxops.fusion.constants import given_value
from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.attention.axes import VIEWS, Axis, Placed, before, input_of
from jaxops.ir.jaxprs import Equation

_DEEPEST = 24
_EXACT = 2**24  # Float32 holds the integers up to this.
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
}
_STEPS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{"abs": np.abs, "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"max": np.maximum, "min": np.minimum, "select_n": lambda which, *cases: np.choose(which, cases)},
    **dict.fromkeys(("convert_element_type", "stop_gradient"), lambda values: values),
}


class _Ramp(NamedTuple):
    """per_query * query + per_key * key + start, in integers."""

    per_query: int = 0
    per_key: int = 0
    start: int = 0

    def plus(self, other: "_Ramp", sign: int) -> "_Ramp":
        return _Ramp(*(own + sign * added for own, added in zip(self, other, strict=True)))


_Values = _Ramp | np.ndarray  # The array has one value, or one for each diagonal.


class Diagonals:
    def __init__(self, graph: Graph, queries: Axis, keys: Axis) -> None:
        self._graph, self._queries, self._keys = graph, queries, keys
        self.ahead = np.arange(1 - queries.size, keys.size)
        self._known: dict[Any, _Values | None] = {}

    def values(self, placed: Placed) -> np.ndarray | None:
        """For each of `ahead`."""
        found = self._as_array(self._of(placed, (0, 0), _DEEPEST), placed)
        return None if found is None else np.broadcast_to(found, self.ahead.shape)

    def _as_array(self, values: _Values | None, placed: Placed) -> np.ndarray | None:
        if not isinstance(values, _Ramp):
            return values
        if values.per_query + values.per_key:
            return None
        return (values.per_key * self.ahead + values.start).astype(placed.var.aval.dtype)

    def _as_ramp(self, values: _Values | None) -> _Ramp | None:
        if not isinstance(values, np.ndarray):
            return values
        is_integer = not values.ndim and abs(float(values)) < _EXACT and float(values).is_integer()
        return _Ramp(start=int(values)) if is_integer else None

    def _checked(self, ramp: _Ramp, placed: Placed) -> _Ramp | None:
        """Unless its dtype might round it, or wrap it around."""
        reach = (
            abs(ramp.per_query) * self._queries.size + abs(ramp.per_key) * self._keys.size + abs(ramp.start)
        )
        return ramp if reach < _EXACT and placed.var.aval.dtype in (np.int32, np.int64, np.float32) else None

    def _of(self, placed: Placed, origin: tuple[int, int], depth: int) -> _Values | None:
        """`origin` is where in the array the first query and the first key are."""
        if (array := given_value(self._graph, placed.var)) is not None:
            return self._stored(np.asarray(array), placed, origin)
        if not depth or (eqn := self._graph.maker(placed.var, "iota", "slice", *VIEWS, *_STEPS)) is None:
            return None
        if (key := (placed, origin)) not in self._known:
            self._known[key] = self._made(eqn, placed, origin, depth - 1)
        return self._known[key]

    def _dimension(self, placed: Placed, axis: Axis) -> int | None:
        return placed.layout.index((axis,)) if (axis,) in placed.layout else None

    def _stored(self, array: np.ndarray, placed: Placed, origin: tuple[int, int]) -> _Values | None:
        if not array.ndim:
            return array
        rows, cols = (self._dimension(placed, axis) for axis in (self._queries, self._keys))
        array = np.moveaxis(
            array[..., None, None], [-2 if rows is None else rows, -1 if cols is None else cols], [0, 1]
        )
        for place, (dimension, axis) in enumerate(((rows, self._queries), (cols, self._keys))):
            if dimension is not None:
                array = array[(slice(None),) * place + (slice(origin[place], origin[place] + axis.size),)]
        array = array.reshape(*array.shape[:2], -1)
        if not (array == (matrix := array[..., :1])).all():
            return None
        if (matrix == matrix.flat[0]).all():
            return np.asarray(matrix.flat[0])
        if rows is not None and cols is not None:
            is_diagonal = (matrix[1:, 1:] == matrix[:-1, :-1]).all()
            return np.concatenate([matrix[:0:-1, 0, 0], matrix[0, :, 0]]) if is_diagonal else None
        start = self._as_ramp(np.asarray(matrix.flat[0]))
        if start is None or (np.diff(matrix.ravel().astype(float)) != 1).any():
            return None
        return self._checked(_Ramp(rows is not None, cols is not None, start.start), placed)

    def _made(self, eqn: Equation, placed: Placed, origin: tuple[int, int], depth: int) -> _Values | None:
        name, places = (
            eqn.primitive.name,
            [self._dimension(placed, axis) for axis in (self._queries, self._keys)],
        )
        if name == "iota":
            if (dimension := eqn.params["dimension"]) not in places:
                return None
            ramp = _Ramp(dimension == places[0], dimension == places[1], origin[places.index(dimension)])
            return self._checked(ramp, placed)
        if name == "slice":
            if any(stride != 1 for stride in eqn.params["strides"] or ()):
                return None
            query, key = (
                start + (place is not None and eqn.params["start_indices"][place])
                for start, place in zip(origin, places, strict=True)
            )
            return self._of(Placed(eqn.invars[0], placed.layout), (query, key), depth)
        if name in VIEWS:
            return (source := before(eqn, placed.layout)) and self._of(source, origin, depth)
        inputs = [input_of(var, placed.layout) for var in eqn.invars]
        return self._elementwise(name, placed, inputs, [self._of(each, origin, depth) for each in inputs])

    @np.errstate(all="ignore")
    def _elementwise(self, name: str, out: Placed, inputs: list[Placed], values: list[Any]) -> _Values | None:
        ramps = list(filter(lambda ramp: ramp is not None, map(self._as_ramp, values)))
        if any(isinstance(each, _Ramp) for each in values) and len(ramps) == len(values):
            first, last = ramps[0], ramps[-1]
            assert first is not None and last is not None
            if name in _COMPARISONS:
                gap = first.plus(last, -1)
                return (
                    None
                    if gap.per_query + gap.per_key
                    else _COMPARISONS[name](gap.per_key * self.ahead + gap.start, 0)
                )
            if name in ("add", "sub"):
                return self._checked(first.plus(last, 1 if name == "add" else -1), out)
            if name == "convert_element_type" and self._checked(first, out):
                return first
        arrays = [self._as_array(*each) for each in zip(values, inputs, strict=True)]
        if any(array is None for array in arrays):
            return None
        return np.asarray(_STEPS[name](*arrays)).astype(out.var.aval.dtype)


def band_of(ahead: np.ndarray, is_seen: np.ndarray) -> tuple[int, int] | None:
    """The first and last diagonal that are seen, if all between them are."""
    seen = ahead[is_seen]
    return (int(seen[0]), int(seen[-1])) if len(seen) and seen[-1] - seen[0] == len(seen) - 1 else None
