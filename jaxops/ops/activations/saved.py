"""What a layer saves for its activation's backward. ffi/cpu/vector/activations.h has the twin.

The slope of a rounded pre-activation is off by that rounding times its size, or more. A slope that is rounded
itself is off by one rounding, whatever the pre-activation is.

Many slopes lie near 1, where 16 bits are coarse. Those above 3/4 are saved as their distance from 1,
moved away from 0 by so much that their size tells them from the others.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxops.ops.activations.formulas import slope

SAVE_THEIR_SLOPE = ("sigmoid", "silu", "gelu", "gelu_tanh")
# The first keeps a tail among float16's normal numbers for longer than the output stays there. With a larger
# second one, the tangents of a second derivative would overflow sooner.
_SCALE, _DISTANCE_SCALE = 16.0, 256.0
_GAP, _DIVIDE = 14.0, 13.0  # The other slopes reach 12.


def saved_slope(slope: Array) -> Array:
    distance = (slope - 1) * _DISTANCE_SCALE
    return jnp.where(slope > 0.75, jnp.where(slope > 1, distance + _GAP, distance - _GAP), slope * _SCALE)


def slope_from(activation: str, saved: Mapping[str, Array]) -> Array:
    """From a layer's saved "slope", or else its "preactivation"."""
    if (stored := saved.get("slope")) is None:
        return slope(activation, saved["preactivation"])
    distance = jnp.where(stored > 0, stored - _GAP, stored + _GAP) * (1 / _DISTANCE_SCALE)
    return jnp.where(jnp.maximum(stored, -stored) > _DIVIDE, distance + 1, stored * (1 / _SCALE))
