"""Gives the stages' arrays the same axes, [*batch, key heads, group, queries, keys], to cut tiles from.

The last axis of the query and its like is their head's. Keys and values are [*batch, key heads, keys, size].
"""

from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, with_gradients
from jaxops.backends.stage import Arrays
from jaxops.ops.attention.scores import PLANES

FACTORS = ("query", "key", "value")
LIKE_QUERY = ("query", "out", "remainder", "dout", "dquery", "pivot_key")
LIKE_KEY = ("key", "value", "dkey", "dvalue")
STATISTICS = ("lse", "largest", "log_sum", "pivot", "unit")
_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("query", "out", "remainder"), ("queries", "heads", None)),
    **dict.fromkeys(("key", "value"), (None, "heads", None)),
    **dict.fromkeys(PLANES, ("heads", "queries", None)),
    **dict.fromkeys(("key_segments", "dropout_key"), (None,)),
    **dict.fromkeys(STATISTICS, ("heads", "queries")),
    **dict.fromkeys(("query_lengths", "key_lengths", "first_query"), ()),
    "query_segments": ("queries",),
    "dropout_rows": ("heads",),
}


def axis_labels(shapes: Shapes) -> AxisLabels:
    """Of the stages' arrays. What is broadcast, such as a single head of keys, is whole on every device."""
    batch = tuple(range(-len(shapes["query"]) + 3, 0))
    labels = {name: (*batch, *axes) for name, axes in _AXES.items()}
    for name in labels.keys() & shapes.keys():
        pairs = zip(labels[name], shapes[name], strict=True)
        labels[name] = tuple(None if size == 1 else label for label, size in pairs)
    return with_gradients(labels)


def with_first_query(operands: Arrays, mesh_axes: Mapping[Hashable, Any]) -> Arrays:
    if "queries" not in mesh_axes:
        return operands
    *batch, queries, _, _ = operands["query"].shape
    first = lax.axis_index(mesh_axes["queries"]).astype(np.int32) * queries
    return operands | {"first_query": jnp.broadcast_to(first, batch)}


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
