"""The statistics that a watch keeps of its value, over all the steps of the loops around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import FLOAT16

# A switch's positions. UNBOUNDED has the dtype's precision and float32's range, which tells the two apart.
OFF, UNBOUNDED, ON = range(3)
# Values of `trouble`. Below the first, it is the share of the magnitudes' sum that underflow takes away.
MUCH_LOST, TOO_LARGE, NOT_A_NUMBER = 0.25, 2.0, 3.0
# One loop for all three sums compiles sooner, and three loops run faster.
_ONE_LOOP = 2**15


class Records(NamedTuple):
    """Each has an element for each watch."""

    peak: Any  # The largest finite magnitude.
    typical: Any  # The mean magnitude, at the step where that is largest.
    faintest: Any  # Minus the same, at the step where it is smallest but not zero.
    trouble: Any
    step: Any  # The first with the most trouble, counted across the loops.

    @classmethod
    def empty(cls, count: int) -> "Records":
        zeros = np.zeros(count, np.float32)
        return cls(zeros, zeros, zeros - np.inf, zeros, zeros.astype(np.int32))

    @classmethod
    def joined(cls, parts: Sequence["Records"], library: Any = jnp) -> "Records":
        return cls(*map(library.concatenate, zip(*parts, strict=True))) if parts else cls.empty(0)

    def then(self, later: "Records") -> "Records":
        step = jnp.where(later.trouble > self.trouble, later.step, self.step)
        return Records(*map(jnp.maximum, self[:-1], later[:-1]), step)  # type: ignore[call-arg]

    def across(self, axes: tuple[Any, ...]) -> "Records":
        """The worst of all devices."""
        worst = lax.pmax(self[:-1], axes)
        step = lax.pmax(jnp.where(self.trouble == worst[-1], self.step, 0), axes)
        return Records(*worst, step)  # type: ignore[call-arg]


def rounded(x: Array, dtype: Any, switch: Array) -> Array:
    stored = x.astype(dtype).astype(x.dtype)
    if dtype == FLOAT16:
        stored = jnp.where(switch == ON, stored, lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant))
    return jnp.where(switch == OFF, x, stored)


def _sums(x: Array, dtype: np.dtype | None) -> tuple[Any, Any, Any]:
    """The peak, the mean and the mean that underflow takes. With no dtype, the peak may be inf or NaN."""
    size, zero = jnp.abs(x), np.float32(0)
    if dtype is None:
        return jnp.where(jnp.isnan(x).any(), np.nan, size.max(initial=0).astype(np.float32)), zero, zero
    size = jnp.where(size < np.inf, size, 0)  # A mask's -inf is as it should be.
    lost: Any = jnp.zeros_like(size)
    if dtype == FLOAT16:
        is_subnormal = size < float(jnp.finfo(dtype).tiny)
        lost = jnp.where(is_subnormal, jnp.abs(size.astype(dtype).astype(x.dtype) - size), 0)
    if x.size > _ONE_LOOP:
        peak, total, lost = size.max(), size.sum(), lost.sum() if dtype == FLOAT16 else zero
    else:
        peak, total, lost = lax.reduce((size, size, lost), (zero,) * 3, _combined, tuple(range(x.ndim)))
    return peak, total / max(x.size, 1), lost / max(x.size, 1)


def _combined(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array, Array]:
    return lax.max(a[0], b[0]), a[1] + b[1], a[2] + b[2]


def recorded(watched: Sequence[tuple[Array, np.dtype | None]], step: Any) -> Records:
    """For some watches at once."""
    measured, dtypes = [_sums(*each) for each in watched], [dtype for _, dtype in watched]
    peak, mean, lost = (jnp.stack(column) for column in zip(*measured, strict=True))
    # From half a step above the largest value, a cast gives inf.
    limits = [
        np.inf if dtype is None else float(jnp.finfo(dtype).max) * (1 + float(jnp.finfo(dtype).eps) / 4)
        for dtype in dtypes
    ]
    share = jnp.minimum(lost / jnp.where(mean > 0, mean, 1), MUCH_LOST)
    trouble = jnp.where(
        jnp.isnan(peak), NOT_A_NUMBER, jnp.where(peak >= np.array(limits, np.float32), TOO_LARGE, share)
    )
    return Records(
        peak, mean, jnp.where(mean > 0, -mean, -np.inf), trouble, jnp.full(len(dtypes), step, np.int32)
    )
