"""How far a run's gradients are from float32's."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@functools.partial(jax.jit, static_argnums=3)
def _squares(scaled: Array, scale: Array, exact: Array, by_row: bool) -> Array:
    """Of the difference and of the exact gradient, in a unit that keeps them in range; and that unit."""
    axes = tuple(range(by_row, exact.ndim))
    exact, scaled = (x.astype(np.float32) if x.dtype.itemsize == 2 else x for x in (exact, scaled))
    peak = jnp.abs(exact).max(axes, keepdims=True)
    unit = jnp.where(peak > 0, peak, 1)
    difference = jnp.abs(scaled / scale.astype(scaled.dtype) - exact) / unit
    # A huge error is still a finite one.
    difference = jnp.where(jnp.isfinite(scaled), jnp.minimum(difference, 1e12), np.inf)
    sums = (jnp.square(x).sum(axes) for x in (difference, jnp.abs(exact) / unit))
    return jnp.stack([*sums, unit.squeeze(axes)])


def _ratio(error: Any, exact: Any) -> Any:
    """Where the exact gradient is zero, any other is all error."""
    return np.sqrt(
        np.where(exact > 0, error / np.where(exact > 0, exact, 1), np.where(error < np.inf, error > 0, error))
    )


@dataclasses.dataclass(frozen=True)
class Errors:
    """Each is the norm of a difference over the norm in float32, and inf if there is an inf or a NaN.

    A *part* is a parameter, or one layer's slice of a parameter that a scan runs over.
    """

    loss: float
    total: float
    parameters: np.ndarray
    parts: np.ndarray  # It is 0 for a part with no gradient in float32.

    @classmethod
    def of(
        cls, results: Sequence[Any], scale: float, exact: Sequence[Any], by_row: Sequence[bool]
    ) -> "Errors":
        """Both start with the loss."""
        pairs = zip(results[1:], exact[1:], by_row, strict=True)
        found = jax.device_get(
            [_squares(ours, np.float32(scale), theirs, rows) for ours, theirs, rows in pairs]
        )
        squares = [each[:2] * each[2] ** 2 for each in (np.float64(each).reshape(3, -1) for each in found)]
        parts, parameters = (
            np.concatenate(squares, axis=1),
            np.stack([each.sum(1) for each in squares], axis=1),
        )
        loss = float(results[0])
        total = float(_ratio(*parameters.sum(1))) if math.isfinite(loss) else math.inf
        return cls(loss, total, _ratio(*parameters), np.where(parts[1] > 0, _ratio(*parts), 0))
