"""What the op knows of the function that it tiles."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jaxops.backends.shards import AxisLabels, with_gradients
from jaxops.backends.stage import Arrays


class End(enum.Enum):
    """How the rows' parts of a result make the whole."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


def positions_of(axis: int) -> str:
    """The operand that numbers the rows along an axis."""
    return f"positions{axis}"


def ties_of(result: str) -> str:
    """The result that counts the elements which equal a maximum or a minimum."""
    return f"{result}_ties"


@dataclasses.dataclass(frozen=True)
class Rowwise:
    """Rows may have several axes, such as batch and time. Their labels are 0, 1 and so on."""

    # It takes any number of rows along each axis, and gives the results and their ties.
    compute: Callable[[Arrays], Arrays]
    axes: int
    labelled: tuple[tuple[str, tuple[int | None, ...]], ...]  # Operands and results.
    ends: tuple[tuple[str, End], ...]  # Of the results that lack an axis.
    dtypes: tuple[tuple[str, np.dtype], ...]  # Of the results.
    width: int  # How many elements of the large value one row has.
    depth: int  # How many terms each of them sums.
    compute_dtype: np.dtype
    rounded: tuple[str, ...]  # The operands of which it reads only a copy in that dtype.
    # A scalar sum whose cotangent only scales the gradients, so that the forward can compute them.
    total: str | None
    # For each derivative rule that isn't linear in its cotangent, the operands that lead to its function.
    before_rules: tuple[frozenset[str], ...]

    @functools.cached_property
    def extremes(self) -> dict[str, End]:
        return {name: end for name, end in self.ends if end is not End.SUM}

    @functools.cached_property
    def labels(self) -> AxisLabels:
        """With those of ties, cotangents and gradients."""
        own = dict(self.labelled)
        return with_gradients(own | {ties_of(name): own[name] for name in self.extremes})

    def lacks(self, name: str) -> list[int]:
        return [axis for axis in range(self.axes) if axis not in self.labels[name]]

    def split_along(self, name: str, mesh_axes: Mapping[Hashable, Any]) -> tuple[Any, ...]:
        """The mesh axes along which each device has only a part of a result."""
        return tuple(each for axis in self.lacks(name) for each in mesh_axes.get(axis, ()))
