"""Completes a call of attention from its arrays. The public function and fusion share this."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.backends.stage import Arrays
from jaxops.ops.attention.rule import Attention
from jaxops.ops.attention.scores import HIDING_BIAS, Scores


def _shards(array: Array, axis: int) -> int:
    """Along an axis, on an Explicit mesh."""
    sharding = jax.typeof(array).sharding
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec.partitions[axis]))


def _may_be_faint(scores: Scores, operands: Arrays) -> bool:
    queries, keys, band = operands["query"].shape[-3], operands["key"].shape[-3], scores.band
    if {"bias", "mask", "query_lengths", "key_lengths"} & set(operands):
        return True
    if "key_segments" in operands:
        sees_itself = (band.lower or 0) <= 0 <= (band.upper or 0)
        if not (sees_itself and operands["key_segments"] is operands["query_segments"]):
            return True
    elif band == (None, None):
        return False
    is_static = isinstance(queries, int) and isinstance(keys, int)
    return scores.fill > HIDING_BIAS or not is_static or band.has_empty_rows(queries, keys)


def _with_a_head_for_each_shard(operands: Arrays) -> Arrays:
    """Repeats the keys of a group that spans devices, in float32 so that their gradients sum in it."""
    heads, shards = operands["key"].shape[-2], _shards(operands["query"], -2)
    if heads == 1 or heads % shards == 0:
        return operands

    def repeated(array: Array) -> Array:
        sharding = jax.typeof(array).sharding
        sharding = sharding.update(spec=jax.P(*sharding.spec.partitions[:-2], None, None))
        wide = jax.sharding.reshard(array.astype(jnp.promote_types(array.dtype, "float32")), sharding)
        return jnp.repeat(wide, math.lcm(heads, shards) // heads, -2, out_sharding=sharding)

    return operands | {name: repeated(operands[name]) for name in ("key", "value")}


def completed(scores: Scores, operands: Arrays, **fields: Any) -> tuple[Attention, Arrays]:
    """The op, with any further `fields`, and its operands."""
    queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
    if isinstance(queries, int) and isinstance(keys, int):
        scores = dataclasses.replace(scores, band=scores.band.within(queries, keys))
    scores = dataclasses.replace(scores, may_be_faint=_may_be_faint(scores, operands))
    gathered = sum(
        array.size
        * array.dtype.itemsize
        // math.prod(_shards(array, axis) for axis in range(array.ndim))
        * parts
        for array in (operands["key"], operands["value"])
        if (parts := _shards(array, -3)) > 1
    )
    operands = _with_a_head_for_each_shard(operands)
    if "bias" in operands:
        operands = operands | {
            "bias": jnp.broadcast_to(operands["bias"], (*operands["bias"].shape[:-1], keys))
        }
    return Attention(scores=scores, gathered_bytes=gathered, **fields), operands
