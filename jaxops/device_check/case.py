"""What a case consists of, and the inputs that cases share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.device_check.bounds import Bound
from jaxops.dtypes import BFLOAT16, FLOAT16, FLOAT32

DTYPES = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}
Shape = tuple[int, ...]

# Limits, far tails, a float16 subnormal, and a value that overflows float16 when it grows.
_SPECIAL_VALUES = (np.inf, -np.inf, np.nan, 0.0, -0.0, 300, -300, 8, -6, -20, 2.0**-20, 60000)


@dataclasses.dataclass(frozen=True)
class Shapes:
    tidy: Shape
    ragged_rows: Shape
    ragged: Shape
    depth: int  # K of a tidy product.
    ragged_depth: int

    def __getitem__(self, turn: int) -> Shape:
        """Cases take turns, which covers each pair of choices without compiling every combination."""
        return (self.tidy, self.ragged_rows, self.ragged)[turn % 3]


# Several tiles each way, on any device.
LARGE = Shapes((512, 1024), (1237, 384), (301, 203), 512, 77)
INTERPRETED = Shapes((32, 128), (19, 128), (5, 256), 128, 128)


@dataclasses.dataclass(frozen=True)
class Case:
    description: str
    fn: Callable[..., Sequence[Any]]
    arguments: Sequence[np.ndarray]
    # From the arguments in float64, to the name and bound of each of fn's results.
    bounds: Callable[..., dict[str, Bound]]


def with_gradients(op: Callable[..., jax.Array]) -> Callable[..., Sequence[jax.Array]]:
    """The output and every gradient. The last argument is the cotangent."""

    def fn(*arguments: Any) -> Sequence[jax.Array]:
        out, pullback = jax.vjp(op, *arguments[:-1])
        return out, *pullback(arguments[-1])

    return fn


def normal(seed: int, shape: Shape, dtype: np.dtype, scale: float = 1) -> np.ndarray:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def special(seed: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Normal values, after a few that kernels get wrong."""
    values = normal(seed, shape, dtype, 2)
    values.flat[: len(_SPECIAL_VALUES)] = np.array(_SPECIAL_VALUES).astype(dtype)
    return values


def turn_of(dtype: np.dtype) -> int:
    return list(DTYPES).index(dtype.name)
