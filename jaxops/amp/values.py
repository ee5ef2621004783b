"""The values that autocast passes from one op to the next."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.dtypes import FLOAT32
from jaxops.jaxprs import is_castable


class Role(enum.Enum):
    """How a float32 value counts when an op picks its dtype."""

    DATA = enum.auto()
    # Counts as half, but is cast only where it is used, so that its gradient is summed in float32.
    DEFERRED = enum.auto()
    # A scalar written in the program, or a broadcast of one. It follows the op's other inputs.
    CONSTANT = enum.auto()
    # A constant that the half dtype can't hold. Its op runs in float32.
    MISFIT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Value:
    array: Any
    role: Role = Role.DATA

    @property
    def aval(self) -> Any:
        return jax.typeof(self.array)

    @property
    def is_castable(self) -> bool:
        return is_castable(self.aval)

    def to(self, dtype: Any) -> Any:
        """The array in `dtype`, if both are floats that autocast handles."""
        if not self.is_castable or self.aval.dtype == dtype:
            return self.array
        return jax.lax.convert_element_type(self.array, dtype)

    def like(self, aval: Any) -> Any:
        return self.to(aval.dtype) if is_castable(aval) else self.array


def constant(scalar: Any, half: np.dtype) -> Value:
    aval = jax.typeof(scalar)
    if aval.shape or not (aval.dtype == FLOAT32 or jnp.issubdtype(aval.dtype, jnp.integer)):
        return Value(scalar)
    size, info = abs(float(scalar)), jnp.finfo(half)
    fits = size == 0 or not np.isfinite(size) or float(info.tiny) <= size <= float(info.max)
    return Value(scalar, Role.CONSTANT if fits else Role.MISFIT)
