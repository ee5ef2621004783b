"""The values that autocast passes from one op to the next."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.base.dtypes import FLOAT32
from jaxops.ir.jaxprs import is_castable

# Marks our own casts, which an outer autocast must not take for the user's.
CAST_SCOPE = "jaxops_cast"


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
        return self._widened if dtype == FLOAT32 else cast(self.array, dtype)

    @functools.cached_property
    def _widened(self) -> Any:
        """Once for all its users, so that their gradients are added in float32."""
        return cast(self.array, FLOAT32)

    def at_most(self, aval: Any) -> "Value":
        """Rounded to the dtype that the program has for it, if that is narrower."""
        is_wider = self.is_castable and is_castable(aval) and aval.dtype.itemsize < self.aval.dtype.itemsize
        return Value(self.to(aval.dtype)) if is_wider else self

    def like(self, aval: Any) -> Any:
        return self.to(aval.dtype) if is_castable(aval) else self.array


def cast(array: Any, dtype: Any) -> Any:
    with jax.named_scope(CAST_SCOPE):
        return jax.lax.convert_element_type(array, dtype)


def constant(scalar: Any, half: np.dtype, exactly: bool) -> Value:
    """It fits the half dtype if that has its range or, with `exactly`, its very value."""
    aval = jax.typeof(scalar)
    if aval.shape or not (aval.dtype == FLOAT32 or jnp.issubdtype(aval.dtype, jnp.integer)):
        return Value(scalar)
    size, info = abs(float(scalar)), jnp.finfo(half)
    fits = size == 0 or not np.isfinite(size) or float(info.tiny) <= size <= float(info.max)
    fits = fits and (not exactly or not np.isfinite(size) or float(half.type(size)) == size)
    return Value(scalar, Role.CONSTANT if fits else Role.MISFIT)
