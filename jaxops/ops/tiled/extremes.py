"""Joins the maxima or minima of blocks or of devices. Tied elements share the gradient evenly, as in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.ops.tiled.work import End

Reduce = Callable[[Array], Array]


class Extreme(NamedTuple):
    value: Array
    ties: Array
    share: Array  # Of its gradient, for each part.


def _joined(parts: Array, ties: Array, best_of: Reduce, sum_of: Reduce) -> Extreme:
    value = best_of(parts)
    if jnp.issubdtype(parts.dtype, jnp.floating):  # A maximum across devices may pass over a NaN.
        value = jnp.where(sum_of(jnp.isnan(parts).astype(ties.dtype)) > 0, jnp.nan, value)
    won = jnp.where(parts == jnp.broadcast_to(value, parts.shape), ties, 0)
    total = sum_of(won)
    return Extreme(value, total, won / jnp.broadcast_to(total, won.shape))


def of_blocks(end: End, parts: Array, ties: Array, leading: int) -> Extreme:
    best_of = jnp.max if end is End.MAX else jnp.min
    return _joined(
        parts, ties, *(functools.partial(f, axis=tuple(range(leading))) for f in (best_of, jnp.sum))
    )


def of_devices(end: End, part: Array, ties: Array, axes: Sequence[Any]) -> Extreme:
    best_of = lax.pmax if end is End.MAX else lax.pmin
    return _joined(part, ties, *(functools.partial(f, axis_name=tuple(axes)) for f in (best_of, lax.psum)))


def differentiable_over_devices(end: End, part: Array, ties: Array, axes: Sequence[Any]) -> Array:
    value, _, share = of_devices(end, fixed := lax.stop_gradient(part), lax.stop_gradient(ties), axes)
    if not jnp.issubdtype(part.dtype, jnp.floating):
        return value
    zero = jnp.where(jnp.isfinite(fixed), part - fixed, 0)
    return value + lax.psum(share.astype(part.dtype) * zero, tuple(axes))
