"""Calls of an op, described by shapes and dtypes, so that they can be run, compiled or timed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxops.backends.stage import Shape
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32

DTYPES = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}
# For compiling: rows that are no multiple of any tile, and more than 2**31 elements.
ROWS = 4099
MATRIX, HUGE = (ROWS, 4096), (2**19 + 128, 4096)

# Limits, far tails, a float16 subnormal, and a value that overflows float16 when it grows.
_SPECIAL_VALUES = (np.inf, -np.inf, np.nan, 0.0, -0.0, 300, -300, 8, -6, -20, 2.0**-20, 60000)


@dataclasses.dataclass(frozen=True)
class Operand:
    """Normal values, unless `edit` changes them."""

    shape: Shape
    dtype: np.dtype = BFLOAT16
    scale: float = 1
    least: float = 0  # Added to each magnitude, as a divisor needs.
    edit: Callable[[np.ndarray], None] | None = None  # Gets them in float64.

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @np.errstate(over="ignore")
    def values(self, seed: int) -> np.ndarray:
        values = np.random.default_rng(seed).standard_normal(self.shape) * self.scale
        values = np.asarray(values + np.copysign(self.least, values))
        if self.edit:
            self.edit(values)
        return values.astype(self.dtype)


def placing(*values: float, at: int = 0) -> Callable[[np.ndarray], None]:
    """An `edit` that puts these values in a row, from a position in the flattened array."""

    def edit(array: np.ndarray) -> None:
        array.flat[at : at + len(values)] = values

    return edit


def special(shape: Shape, dtype: np.dtype, at: int = 0) -> Operand:
    """With a few values that kernels get wrong."""
    return Operand(shape, dtype, 2, edit=placing(*_SPECIAL_VALUES, at=at))


@dataclasses.dataclass(frozen=True)
class Sample:
    """One call: `op(*operands, **options)`."""

    operands: tuple[Operand, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The dtypes that the results must have. By default, the first operand's.
    result_dtypes: tuple[np.dtype, ...] = ()
    cotangent: Callable[[Shape, np.dtype], Operand] = Operand

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [operand.type for operand in self.operands]

    def __str__(self) -> str:
        operands = (f"{operand.dtype}{list(operand.shape)}" for operand in self.operands)
        return ", ".join([*operands, *(f"{name}={value}" for name, value in self.options.items())])


def sample(*operands: Operand | Shape, **options: Any) -> Sample:
    """A bare shape stands for normal values in bfloat16."""
    return Sample(tuple(each if isinstance(each, Operand) else Operand(each) for each in operands), options)


@dataclasses.dataclass(frozen=True)
class SampleSizes:
    """The sizes that suit a device, or an interpreter."""

    tidy: Shape
    ragged_rows: Shape
    ragged: Shape
    depth: int  # K of a tidy product.
    ragged_depth: int

    def __getitem__(self, turn: int) -> Shape:
        """Samples take turns, which covers each pair of choices without compiling every combination."""
        return (self.tidy, self.ragged_rows, self.ragged)[turn % 3]


def turn_of(dtype: np.dtype) -> int:
    return list(DTYPES).index(dtype.name)
