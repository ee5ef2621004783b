"""Which token lies where in an array, after the program has moved or sliced it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.fusion.constants import indices
from jaxops.fusion.graph import Graph
from jaxops.ir.jaxprs import Equation

MOVES = ("broadcast_in_dim", "dynamic_slice", "reshape", "slice", "squeeze", "transpose")
Move = Callable[[Any], Any]  # Of a NumPy or JAX array. Any axes after the tokens' stay as they are.


@dataclasses.dataclass(frozen=True, eq=False)
class TokenLayout:
    ids: np.ndarray  # Numbers the tokens. It broadcasts to the array, and has size 1 along `axis`.
    axis: int | None = None  # The vocabulary's, if the array still has one.
    moves: tuple[Move, ...] = ()  # From where the tokens started.

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | None = None) -> "TokenLayout":
        return cls(np.arange(math.prod(shape)).reshape(shape), axis)

    @property
    def tokens(self) -> tuple[int, ...]:
        """Their shape, without the vocabulary's axis."""
        return tuple(size for axis, size in enumerate(self.ids.shape) if axis != self.axis)

    def holds(self, other: "TokenLayout") -> bool:
        """Whether an elementwise step on the two meets each token with itself."""
        return np.array_equal(self.ids, other.ids)

    def lists(self, other: "TokenLayout") -> bool:
        """Whether a reshape would make them so."""
        return np.array_equal(self.ids.ravel(), other.ids.ravel())

    def moved(self, array: Any) -> Any:
        """An array whose first axes are the tokens as they started, with those as `tokens`."""
        for move in self.moves:
            array = move(array)
        return array.reshape(self.tokens + array.shape[self.ids.ndim :])

    def _after(self, move: Move, axis: int | None) -> "TokenLayout":
        return TokenLayout(move(self.ids), axis, (*self.moves, move))

    def reshaped(self, shape: Sequence[int], axis: int | None = None) -> "TokenLayout":
        rank = self.ids.ndim
        return self._after(lambda array: array.reshape((*shape, *array.shape[rank:])), axis)

    def transposed(self, order: Sequence[int]) -> "TokenLayout":
        axis = None if self.axis is None else list(order).index(self.axis)
        return self._after(lambda array: array.transpose((*order, *range(len(order), array.ndim))), axis)

    def _sliced(self, eqn: Equation, starts: Sequence[int], steps: Sequence[int]) -> "TokenLayout | None":
        old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if self.axis is not None and old[self.axis] != new[self.axis]:
            return None
        cuts = tuple(
            slice(None) if size == whole else slice(start, start + (size - 1) * step + 1, step)
            for start, step, size, whole in zip(starts, steps, new, old, strict=True)
        )
        return self._after(lambda array: array[cuts], self.axis)

    def _with_shape(self, old: Sequence[int], new: Sequence[int]) -> "TokenLayout | None":
        if self.axis is None:
            return self.reshaped(new)
        before, vocab_size = math.prod(old[: self.axis]), old[self.axis]
        for axis, size in enumerate(new):
            if size == vocab_size and math.prod(new[:axis]) == before:
                return self.reshaped((*new[:axis], 1, *new[axis + 1 :]), axis)
        return None

    def after(self, graph: Graph, eqn: Equation) -> "TokenLayout | None":
        """For one of `MOVES`, unless it cuts the vocabulary, or mixes it with the tokens."""
        name, params = eqn.primitive.name, eqn.params
        old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        if not all(isinstance(size, int) and size for size in new):
            return None
        if name == "transpose":
            return self.transposed(tuple(map(int, params["permutation"])))
        if name == "broadcast_in_dim":
            axes = list(map(int, params["broadcast_dimensions"]))
            if axes != sorted(axes) or (self.axis is not None and math.prod(old) != math.prod(new)):
                return None
            sizes = dict(zip(axes, self.ids.shape, strict=True))
            shape = [sizes.get(axis, 1) for axis in range(len(new))]
            return self.reshaped(shape, None if self.axis is None else axes[self.axis])
        if math.prod(size for axis, size in enumerate(old) if axis != self.axis) != self.ids.size:
            return None  # It has been broadcast.
        if name == "slice":
            return self._sliced(eqn, params["start_indices"], params["strides"] or [1] * len(old))
        if name == "dynamic_slice":
            starts: list[Any] = [indices(graph, start) for start in eqn.invars[1:]]
            if any(start is None for start in starts):
                return None
            clamped = np.clip(starts, 0, np.subtract(old, new)).tolist()
            return self._sliced(eqn, clamped, [1] * len(old))
        return None if name == "reshape" and params["dimensions"] else self._with_shape(old, new)
