"""Gives the stages' arrays the same axes, [*batch, key heads, group, queries, keys], to cut tiles from.

The last axis of the query and its like is their head's. Keys and values are [*batch, key heads, keys, size].
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.ops.attention.scores import PLANES

LIKE_QUERY = ("query", "out", "remainder", "dout", "dquery", "pivot_key")
LIKE_KEY = ("key", "value", "dkey", "dvalue")
STATISTICS = ("lse", "largest", "log_sum", "pivot", "unit")


def grouped(operands: Arrays) -> Arrays:
    """Adds the positions, `queries` and `keys`."""
    (*batch, queries, _, _), (*_, keys, key_heads, _) = operands["query"].shape, operands["key"].shape
    rank = len(batch)

    def in_groups(array: Array) -> Array:
        heads = array.shape[rank]
        groups = (1, 1) if heads == 1 else (key_heads, heads // key_heads)
        return array.reshape(*array.shape[:rank], *groups, *array.shape[rank + 1 :])

    def spread(array: Array, *axes: int) -> Array:
        return lax.expand_dims(array, [rank + axis for axis in range(4) if axis not in axes])

    tile = {}
    for name, array in operands.items():
        if name in LIKE_KEY:
            tile[name] = array.swapaxes(-3, -2)
        elif name in LIKE_QUERY:
            tile[name] = in_groups(array.swapaxes(-3, -2))
        elif name in PLANES:
            tile[name] = in_groups(array)
        elif name in STATISTICS:
            tile[name] = in_groups(array)[..., None]
        elif name == "dropout_rows":
            tile[name] = spread(in_groups(array), 0, 1)
        elif name == "dropout_key":
            tile["first_word"], tile["second_word"] = spread(array[..., 0]), spread(array[..., 1])
        else:
            tile[name] = spread(array, *{"query_segments": [2], "key_segments": [3]}.get(name, []))
    ones = (1,) * (rank + 2)
    tile["keys"] = lax.broadcasted_iota(np.int32, (*ones, 1, keys), rank + 3)
    tile["queries"] = lax.broadcasted_iota(np.int32, (*ones, queries, 1), rank + 2) + tile.pop(
        "first_query", 0
    )
    return tile


def ungrouped(name: str, array: Array, dtype: Any) -> Array:
    array = array.astype(dtype)
    if name not in LIKE_KEY:
        array = lax.collapse(array, array.ndim - 4, array.ndim - 2)
    if name in STATISTICS:
        return array[..., 0]
    return array if name == "dbias" else array.swapaxes(-3, -2)


def query_axis(name: str, array: Array) -> int | None:
    return None if name in LIKE_KEY or array.shape[-2] == 1 else -2


def key_axis(name: str, array: Array) -> int | None:
    axis = -2 if name in LIKE_KEY else -1
    return None if name in LIKE_QUERY or array.shape[axis] == 1 else axis


def summed_to(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.sum(array, [axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
