"""What keeps attention's gradients exact where the usual backward cancels. layout.py has the axes.

The scores' gradient is `weight * (dout . value - dout . out)`. That difference is tiny beside its terms for a
key that has nearly all the weight, and for every key if the values share an offset. So the rounded `out`
won't do, and for the first case even float32 won't.

- A row's *pivot* is its heaviest key, or -1 if it has none. The forward keeps it out of its sums. That gives
  `out` less the pivot's value with no cancellation, and lets no large term swallow the small ones.
- The *remainder* is what the stored `out` lacks, as exact as that difference is. It is stored in units of
  each row's largest, so that 16 bits hold it.
- The exact gradients of a row's scores sum to 0, so an offset that the keys share has no effect on the
  query's gradient. What the rounded ones sum to is the row's *leak*. The backward takes that many times the
  offset from the query's gradient, with the pivot's key standing in for it.

A query always sees its pivot, so a masked key plays no part in this. ffi/cpu/attention/vector.h has the twin.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT16, rounded_in_float32

NO_PIVOT = np.int32(-1)


def remainder_dtype(compute_dtype: np.dtype) -> np.dtype:
    return FLOAT16 if compute_dtype.itemsize == 2 else compute_dtype


def rows_at(pivot: Array, array: Array) -> Array:
    """Each query's row of the keys or the values, or zeros."""
    rows = jnp.take_along_axis(jnp.expand_dims(array, -3), pivot, -2, mode="clip")
    return jnp.where(pivot >= 0, rows, 0)


def with_remainder(out: Array, value: Array, beyond_value: Array, dtype: np.dtype) -> Arrays:
    """`beyond_value` is `out - value`, which is the more exact of the two where it is the smaller."""
    stored = rounded_in_float32(out, dtype)
    remainder = jnp.where(jnp.abs(beyond_value) < jnp.abs(out), beyond_value - (stored - value), out - stored)
    remainder = lax.stop_gradient(remainder)
    unit = jnp.abs(remainder).max(-1, keepdims=True, initial=jnp.finfo(np.float32).tiny)
    return {"out": stored, "remainder": remainder / unit, "unit": unit}


def along_dout(dout: Array, out: Array, remainder: Array, value: Array) -> Arrays:
    """For each row: `along` is dout . out, and `excess` is dout . the pivot's `value`, less that."""
    terms = {"along": out + remainder, "excess": value - out - remainder}
    return {name: (dout * term).sum(-1, keepdims=True) for name, term in terms.items()}


def without_leak(dquery: Array, key: Array, leak: Array, squares: Array) -> Array:
    """`key` is the pivot's, and `squares` the sum of the squares of the terms that make up the leak.

    Keys with no offset would give a gradient whose square is about `squares` times the key's. The further it
    falls short of that, the more of the key is offset. Taking away the rest of the key would only add noise.
    """
    expected = squares * jnp.square(key).sum(-1, keepdims=True)
    found = 2 * jnp.square(dquery - leak * key).sum(-1, keepdims=True)
    is_short = found < expected
    return dquery - jnp.where(is_short, leak * (1 - found / jnp.where(is_short, expected, 1)), 0) * key
