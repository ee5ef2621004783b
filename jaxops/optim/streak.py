"""Counts the steps that have been skipped in a row, for a fixed loss scale.

A stored state must restore into `optimizer.init(params)`, so the state can have no new leaf. The streak lies
in the high bits of the leaf `skipped`, as its difference from what the two counts suggest. So a state without
those bits is valid too, such as one from `flax.serialization`, which reads the attribute and not the leaf.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

# About as many as a dynamic scale takes to fall to its floor. A few bad batches make fewer.
STUCK_AFTER = 20
_COUNT_BITS, _STREAKS = 26, 32


def count_in(leaf: Array) -> Array:
    return leaf & np.int32(2**_COUNT_BITS - 1)


def _suggested(skipped: Array, steps: Array) -> Array:
    """A full streak if there must have been one."""
    return jnp.where(skipped // STUCK_AFTER > steps, np.int32(STUCK_AFTER), np.int32(0))


def streak_in(leaf: Array, steps: Array) -> Array:
    """At most STUCK_AFTER. It is not counted before the first good step."""
    return ((leaf >> _COUNT_BITS) + _suggested(count_in(leaf), steps)) % _STREAKS


def advanced(leaf: Array, steps: Array, is_skipped: Array) -> Array:
    """The leaf after one more call. `steps` is from before it."""
    skipped, later_steps = (
        count_in(leaf + is_skipped.astype(np.int32)),
        steps + (~is_skipped).astype(np.int32),
    )
    streak = jnp.where(is_skipped, jnp.minimum(streak_in(leaf, steps) + 1, STUCK_AFTER), 0)
    difference = jnp.where(later_steps > 0, (streak - _suggested(skipped, later_steps)) % _STREAKS, 0)
    return skipped | difference << _COUNT_BITS
