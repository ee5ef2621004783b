"""Which rows each group has. Whatever the sizes, groups lie in order and within the rows."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import explicit_mesh, resharded

MOST_ROWS = 2**30 - 1  # So that two counts add up in an int32.


def _as_int32(values: Array, least: int, most: Any) -> Array:
    """Clipped first, in a dtype that holds the limits."""
    values = values.astype(np.int32) if values.dtype.itemsize < 4 else values
    return values.clip(max(least, np.iinfo(values.dtype).min), most).astype(np.int32)


def bounds(sizes: Array, rows: Any, count: int, offset: Array | None = None) -> Arrays:
    """The "starts" and "ends" of `count` groups, from the one at `offset`. A negative size counts as 0."""
    sizes = _as_int32(resharded(sizes, P()) if explicit_mesh([sizes]) else sizes, 0, rows)
    is_safe = isinstance(rows, int) and rows * len(sizes) < 2**31
    ends = (
        sizes.cumsum().clip(max=rows)
        if is_safe
        else lax.associative_scan(lambda a, b: (a + b).clip(max=rows), sizes)
    )
    edges = jnp.pad(ends.astype(np.int32), (1, 0))
    if offset is not None:
        places = _as_int32(offset, -count, len(sizes)) + jnp.arange(count + 1, dtype=np.int32)
        edges = jnp.take(edges, places.clip(0, len(sizes)), mode="clip")
    return {"starts": edges[:-1], "ends": edges[1:]}


def for_shard(operands: Arrays, rows: int, mesh_axes: Mapping[Hashable, Any]) -> Arrays:
    """With the bounds of this device's groups, counted from its first row."""
    edges = {name: operands[name] for name in ("starts", "ends") if name in operands}
    if axes := mesh_axes.get("group"):
        edges = {name: x.reshape(lax.axis_size(axes), -1)[lax.axis_index(axes)] for name, x in edges.items()}
    if axes := mesh_axes.get("rows"):
        edges = {name: (x - lax.axis_index(axes) * rows).clip(0, rows) for name, x in edges.items()}
    return operands | edges


def as_matrices(operands: Arrays) -> Arrays:
    """Under `vmap`, each row has become several."""
    *rows, _ = operands["x" if "x" in operands else "dout"].shape
    if isinstance(count := math.prod(rows), int) and count > MOST_ROWS:
        raise ValueError(f"ragged_dot takes at most {MOST_ROWS:,} rows; got {count:,}")
    matrices = {
        name: operands[name].reshape(count, operands[name].shape[-1])
        for name in ("x", "dout")
        if name in operands
    }
    return operands | matrices | {name: operands[name] * math.prod(rows[1:]) for name in ("starts", "ends")}
