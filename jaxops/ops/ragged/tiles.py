"""Groups in plain XLA of fixed shapes: each is padded to whole tiles of rows, for one batched product."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.dispatch.sharding import varying_along, varying_axes


def _tile_rows(rows: Any, groups: int) -> Any:
    """Half an even group. Padding then adds at most half the work, and there are three tiles for a group."""
    half = rows // (2 * groups)
    return (half // 8 * 8 or max(half, 1)) if isinstance(half, int) else half + 1


@dataclasses.dataclass(frozen=True)
class RowTiles:
    groups: Array  # Of each tile.
    sources: Array  # The row in each place of each tile. Padding has one past the last.
    places: Array  # Of each row among all those. A row of no group has one past the last.

    @classmethod
    def of(cls, starts: Array, ends: Array, rows: Any) -> "RowTiles":
        count, length = len(starts), _tile_rows(rows, len(starts))
        tiles = (rows + count * (length - 1)) // length
        own = (ends - starts + (length - 1)) // length
        firsts = (lasts := own.cumsum(dtype=np.int32)) - own
        tile, row = (jnp.arange(size, dtype=np.int32) for size in (tiles, rows))
        groups, owners = (
            (edges[None, :-1] <= each[:, None]).sum(1, dtype=np.int32)
            for edges, each in ((lasts, tile), (ends, row))
        )
        within = jnp.arange(length, dtype=np.int32)[None]
        sources = (starts[groups] + (tile - firsts[groups]) * length)[:, None] + within
        is_in_group = (starts[owners] <= row) & (row < ends[owners])
        return cls(
            groups,
            jnp.where(sources < ends[groups][:, None], sources, rows),
            jnp.where(is_in_group, firsts[owners] * length + row - starts[owners], tiles * length),
        )

    def tiled(self, rows: Array) -> Array:
        return jnp.take(rows, self.sources, 0, mode="fill", fill_value=0)

    def untiled(self, tiles: Array) -> Array:
        return jnp.take(tiles.reshape(-1, tiles.shape[-1]), self.places, 0, mode="fill", fill_value=0)

    def for_each_tile(self, weights: Array) -> Array:
        return jnp.take(weights, self.groups, 0, mode="clip", indices_are_sorted=True)

    def for_each_group(self, parts: Array, count: int) -> Array:
        zeros = varying_along(jnp.zeros((count, *parts.shape[1:]), parts.dtype), varying_axes(parts))
        return zeros.at[self.groups].add(parts, indices_are_sorted=True, mode="promise_in_bounds")
