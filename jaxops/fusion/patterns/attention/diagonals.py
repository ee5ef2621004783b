"""Finds the arrays whose values follow from how far a key is ahead of a query, such as a causal mask.

It works on one value for each diagonal, so its time is in proportion to the length.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxops.ir import elementwise
from jaxops.ir.axes import Axes, Layout, overlap, size_of
from jaxops.ir.conditions import Condition
from jaxops.ir.constants import laid_out
from jaxops.ir.terms import Term
from jaxops.ops.attention.scores import Band

_EXACT = 2**24  # Float32 holds the integers up to this.


class _Ramp(NamedTuple):
    """per_query * query + per_key * key + start, in integers."""

    per_query: int = 0
    per_key: int = 0
    start: int = 0

    def plus(self, other: "_Ramp", sign: int) -> "_Ramp":
        return _Ramp(*(own + sign * added for own, added in zip(self, other, strict=True)))


_Values = _Ramp | np.ndarray  # The array has one value, or one for each diagonal.


def _as_ramp(values: _Values | None) -> _Ramp | None:
    if not isinstance(values, np.ndarray):
        return values
    is_integer = not values.ndim and abs(float(values)) < _EXACT and float(values).is_integer()
    return _Ramp(start=int(values)) if is_integer else None


class Diagonals:
    def __init__(self, others: Axes, queries: Axes, keys: Axes) -> None:
        self._others, self._matrix = others, Layout((others, queries, keys))
        self._ahead = np.arange(1 - size_of(queries), size_of(keys))
        self._known: dict[Term, _Values | None] = {}

    def band(self, condition: Condition) -> Band | None:
        """If it holds on some neighbouring diagonals, and nowhere else."""
        if any(term.var not in term.graph.constants for term in condition.terms):
            return None
        values = [self._of(term) for term in condition.terms]
        arrays = [self._as_array(*each) for each in zip(values, condition.terms, strict=True)]
        if any(array is None for array in arrays):
            return None
        seen = self._ahead[np.broadcast_to(condition.holds(*arrays), self._ahead.shape)]
        return (
            Band(int(seen[0]), int(seen[-1])) if len(seen) and seen[-1] - seen[0] == len(seen) - 1 else None
        )

    def key_lengths(self, condition: Condition) -> Term | None:
        """The integers, if it says that a key's position is less than them."""
        term, *others = condition.terms
        if others or not condition.truth or term.name not in ("lt", "gt"):
            return None
        position, lengths = term.inputs[:: 1 if term.name == "lt" else -1]
        if position.var not in term.graph.constants or lengths.dtype not in (np.int32, np.int64):
            return None
        ramp = self._of(position)
        return lengths if isinstance(ramp, _Ramp) and ramp == _Ramp(per_key=1) else None

    def _as_array(self, values: _Values | None, term: Term | None = None) -> np.ndarray | None:
        if not isinstance(values, _Ramp):
            return values
        along = values.per_key * self._ahead + values.start
        return None if values.per_query + values.per_key else along.astype(term.dtype if term else int)

    def _checked(self, ramp: _Ramp, term: Term) -> _Ramp | None:
        """Unless its dtype might round it, or wrap it around."""
        _, queries, keys = self._matrix.shape
        reach = abs(ramp.per_query) * queries + abs(ramp.per_key) * keys + abs(ramp.start)
        return ramp if reach < _EXACT and term.dtype in (np.int32, np.int64, np.float32) else None

    def _of(self, term: Term) -> _Values | None:
        if term not in self._known:
            array = term.graph.constants.array(term.var)
            if array is not None:
                is_shared = not overlap(laid_out(array, term.layout).axes, self._others)
                self._known[term] = self._stored(term.folded(self._matrix), term, is_shared)
            else:
                self._known[term] = self._computed(term) if term.step else None
        return self._known[term]

    def _stored(self, array: Any, term: Term, is_shared: bool) -> _Values | None:
        if not (is_shared or (array == array[:1]).all()):
            return None
        matrix, first = array[0], np.asarray(array.flat[0])
        if (matrix == first).all():
            return first
        if matrix.shape == self._matrix.shape[1:] and 1 not in matrix.shape:
            is_diagonal = (matrix[1:, 1:] == matrix[:-1, :-1]).all()
            return np.concatenate([matrix[:0:-1, 0], matrix[0]]) if is_diagonal else None
        if (start := _as_ramp(first)) is None or (np.diff(matrix.ravel().astype(float)) != 1).any():
            return None
        return self._checked(_Ramp(matrix.shape[0] > 1, matrix.shape[1] > 1, start.start), term)

    def _computed(self, term: Term) -> _Values | None:
        name, values = term.name, list(map(self._of, term.inputs))
        ramps: list[Any] = list(map(_as_ramp, values))
        if any(isinstance(each, _Ramp) for each in values) and None not in ramps:
            if name in elementwise.COMPARISONS:
                gap = self._as_array(ramps[0].plus(ramps[1], -1))
                return None if gap is None else elementwise.computed(term.step, [gap, 0])
            if name in ("add", "sub"):
                return self._checked(ramps[0].plus(ramps[1], 1 if name == "add" else -1), term)
            if name == "convert_element_type" and self._checked(ramps[0], term):
                return ramps[0]
        arrays = [self._as_array(*each) for each in zip(values, term.inputs, strict=True)]
        return None if any(array is None for array in arrays) else elementwise.computed(term.step, arrays)
