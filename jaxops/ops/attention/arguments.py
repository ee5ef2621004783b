"""Checks the arguments of `dot_product_attention`, and gives them the forms that its stages take."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base import validate
from jaxops.ops.attention.scores import Band
from jaxops.ops.dropout.arguments import Rate, checked_mask_shape, key_words


def _with_rank(array: Array, rank: int) -> Array:
    return lax.expand_dims(array, range(rank - array.ndim))


def factors(query: Array, key: Array, value: Array) -> Arrays:
    """With at least four axes."""
    q, k, v = (_with_rank(array, max(4, query.ndim)) for array in (query, key, value))
    got = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"query must have shape [..., T, N, H], key [..., S, K, H] and value [..., S, K, Hv]; {got}"
        )
    if 0 in (*k.shape[-2:], q.shape[-2], v.shape[-1]):
        raise ValueError(f"there must be at least one head, of size 1 or more; {got}")
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"the number of query heads must be a multiple of the number of key heads; {got}")
    return {"query": q, "key": k, "value": v}


def scores_shape(operands: Arrays) -> tuple[int, ...]:
    *batch, queries, heads, _ = operands["query"].shape
    return *batch, heads, queries, operands["key"].shape[-3]


def plane(argument: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = jnp.asarray(value)
    if argument == "mask" and array.dtype != bool:
        raise TypeError(f"mask must be boolean, and an additive mask goes in bias; got {array.dtype}")
    if argument == "bias":
        is_integer = jnp.issubdtype(array.dtype, jnp.integer)
        array = validate.float_array("bias", array.astype(np.float32) if is_integer else array)
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"{argument} must broadcast to [..., heads, queries, keys], which is {shape}; got {array.shape}"
        )
    return _with_rank(array, len(shape))


def integers(argument: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{argument} must be integers; got {array.dtype}")
    if _with_rank(array, len(shape)).shape != shape:
        raise ValueError(f"{argument} must have shape {shape}; got {array.shape}")
    return _with_rank(array, len(shape)).astype(np.int32)


def segments(value: Any, shape: tuple[int, ...]) -> Arrays:
    *batch, _, queries, keys = shape
    if isinstance(value, tuple) and len(value) == 2:
        return {
            "query_segments": integers("the queries' segment_ids", value[0], (*batch, queries)),
            "key_segments": integers("the keys' segment_ids", value[1], (*batch, keys)),
        }
    if queries != keys:
        raise ValueError(f"segment_ids must be a tuple of two arrays for {queries} queries and {keys} keys")
    return dict.fromkeys(("query_segments", "key_segments"), integers("segment_ids", value, (*batch, keys)))


def band(is_causal: Any, window: Any) -> Band:
    causal = Band(upper=0 if validate.flag("is_causal", is_causal) else None)
    if window is None:
        return causal
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or any(
        isinstance(side, bool) or not isinstance(side, int | np.integer) for side in sides
    ):
        raise TypeError(
            f"local_window_size must be an integer or a pair, and static under jit; got {window!r}"
        )
    return causal & Band(-int(sides[0]), int(sides[1]))


def dropout(rate: Any, key: Any, shape: tuple[int, ...]) -> tuple[dict[str, Any], Arrays]:
    """The fields of `Scores`, and the operands, that give the mask of `dropout_mask(key, shape, rate)`."""
    checked = Rate(validate.number("dropout_rate", rate, "from 0 to 1", 0, 1))
    if checked.value == 0:
        return {}, {}
    if key is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_key; got None")
    *batch, heads, queries, _ = checked_mask_shape(shape, ())
    rows = lax.iota(np.uint32, math.prod(batch) * heads) * jnp.asarray(queries).astype(np.uint32)
    return {"keep_scale": checked.upscale(), "dropout_threshold": int(checked.threshold())}, {
        "dropout_key": jnp.broadcast_to(key_words(key, None), (*batch, 2)),
        "dropout_rows": rows.reshape(*batch, heads),
    }


def is_traced(scale: Any) -> bool:
    if isinstance(scale, jax.core.Tracer) and math.prod(np.shape(scale)) != 1:
        raise ValueError(f"scale must be one number; got shape {np.shape(scale)}")
    return isinstance(scale, jax.core.Tracer)
