"""Attention on a TPU, by JAX's splash attention."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.backends.xla import rounded
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, FLOAT32, rounded_in_float32
from jaxops.ops.attention.borrowed import (
    resumed_gradients,
    run_locally,
    why_another_meaning,
    why_mask_is_too_large,
)
from jaxops.ops.attention.layout import FACTORS
from jaxops.ops.attention.rows import needs_bias, seen_within
from jaxops.ops.attention.scores import Band, Scores
from jaxops.ops.attention.shifts import around
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage
from jaxops.ops.linear.xla import rounded_to

_BLOCKS = (512, 256, 128)  # Multiples of the lanes, as it requires.
_LARGEST_HEAD, _LANES = 256, 128


def _needs_dense_mask(scores: Scores, operands: Avals) -> bool:
    """Segment ids can hide keys from every query, and what hides whole rows is put right afterwards."""
    queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
    if "mask" in operands and operands["mask"].shape[-1] > 1 and operands["mask"].shape[-3:-1] != (1, 1):
        return True
    return scores.band != Band() and ("first_query" in operands or scores.band.has_empty_rows(queries, keys))


def _masks(scores: Scores, operands: Arrays) -> Arrays:
    """For each example: a dense mask, or segment ids, or nothing."""
    (batch, queries, *_), keys = operands["query"].shape, operands["key"].shape[1]
    masks = {name: each for name, each in operands.items() if name != "blind"}
    if _needs_dense_mask(scores, operands):
        seen = seen_within(scores, scores.band, masks)
        assert seen is not None
        seen = seen | operands["blind"][..., None] if "blind" in operands else seen
        return {"mask": jnp.broadcast_to(seen, (batch, seen.shape[1], queries, keys))}
    of_keys: Arrays = {name: masks[name] for name in ("query", "key", "key_lengths", "mask") if name in masks}
    if "mask" in masks and masks["mask"].shape[-1] == 1:
        del of_keys["mask"]
    ids: Arrays = {name: masks[name] for name in ("query_segments", "key_segments") if name in masks}
    if (is_key := seen_within(scores, Band(), of_keys)) is None:
        return ids
    of_queries = ids.get("query_segments", jnp.zeros((batch, queries), np.int32))
    # No query has this id, unless theirs include both ends of int32's range.
    unused = of_queries.min(1, keepdims=True) - 1
    return {
        "query_segments": of_queries,
        "key_segments": jnp.where(is_key[:, 0, 0], ids.get("key_segments", 0), unused),
    }


def _splash(stage: AttentionStage, operands: Arrays, gives_lse: bool) -> Any:
    """For [heads, length, size]."""
    (queries, heads, _), keys = operands["query"].shape, operands["key"].shape[0]
    (lower, upper), shape = stage.scores.band, (queries, keys)
    band: Any = splash.FullMask(shape)
    if (lower, upper) != (None, None):
        band = splash.LocalMask(shape, (None if lower is None else -lower, upper), 0)
    rows, cols = (next(block for block in _BLOCKS if length % block == 0) for length in shape)
    sizes: dict[str, Any] = {
        f"block_{side}{stage}": block
        for side, block in (("q", rows), ("kv", cols))
        for stage in ("", "_dq", "_dkv")
    }
    kernel = splash.make_splash_mha_single_device(
        operands["mask"] if "mask" in operands else splash.MultiHeadMask([band] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        save_residuals=gives_lse,
        attn_logits_soft_cap=stage.scores.cap,
    )
    return compat.usable_under_jit(kernel)


def _is_power_of_two(scale: float) -> bool:
    return abs(math.frexp(scale)[0]) == 0.5


def _scaled(query: Array, key: Array, scale: float) -> tuple[Array, Array]:
    """It has no scale of its own. A scaled query that bfloat16 can't hold is split into two, side by side."""
    exact = query.astype(FLOAT32) * scale
    if _is_power_of_two(scale):
        return exact.astype(query.dtype), key
    high = jax.lax.reduce_precision(exact, 8, 7)
    return jnp.concatenate([high, exact - high], -1).astype(query.dtype), jnp.concatenate([key, key], -1)


def _on_example(stage: AttentionStage, operands: Arrays) -> Arrays:
    size, scale = operands["query"].shape[-1], stage.scores.scale
    by_head = {
        name: array.swapaxes(0, 1) for name, array in operands.items() if name in (*FACTORS, "out", "dout")
    }
    factors = [*_scaled(by_head["query"], by_head["key"], scale), by_head["value"]]
    ids = None
    if "key_segments" in operands:
        ids = splash.SegmentIds(operands["query_segments"], operands["key_segments"])
    attend = _splash(stage, operands, isinstance(stage, AttentionForward))
    if isinstance(stage, AttentionForward):
        out, (lse,) = attend(*factors, ids)
        return {"out": out.swapaxes(0, 1), "lse": lse}
    saved = [by_head["out"], operands["lse"]]
    dq, dk, dv = resumed_gradients(lambda *arrays: attend(*arrays, ids), factors, saved, by_head["dout"])
    dq = dq[..., :size].astype(FLOAT32) * scale
    dk = dk.reshape(*dk.shape[:-1], -1, size).sum(-2, FLOAT32)
    return {name: each.swapaxes(0, 1) for name, each in {"dquery": dq, "dkey": dk, "dvalue": dv}.items()}


def _library(stage: AttentionStage, operands: Arrays) -> Arrays:
    """A TPU runs a grid in order anyway, and the interpreter can't run this kernel under `vmap`."""
    arrays = {name: operands[name] for name in (*FACTORS, "out", "dout", "lse") if name in operands}
    example = functools.partial(run_locally, functools.partial(_on_example, stage))
    return jax.lax.map(example, arrays | _masks(stage.scores, operands))


def _kernel(stage: AttentionStage, operands: Arrays) -> Arrays:
    scale, query = stage.scores.scale, operands["query"]
    if _is_power_of_two(scale) or 2 * query.shape[-1] <= _LANES:
        return around(_library, stage, operands)
    # Splitting a larger head would double the work, so the scaled query is rounded once more.
    scaled = rounded_in_float32(rounded_to(query, BFLOAT16) * scale, BFLOAT16)
    unscaled = dataclasses.replace(
        stage,
        scores=dataclasses.replace(stage.scores, scale=1.0),
        result_dtypes=tuple((name, FLOAT32 if name == "dquery" else x) for name, x in stage.result_dtypes),
    )
    found = around(_library, unscaled, operands | {"query": scaled})
    return rounded(stage, found | ({"dquery": found["dquery"] * scale} if "dquery" in found else {}))


def _why_unsupported(stage: AttentionStage, operands: Avals) -> str | None:
    (queries, _, size), (keys, _, value_size) = operands["query"].shape[-3:], operands["value"].shape[-3:]
    if stage.compute_dtype == np.float16:
        return "the TPU kernels have no float16"
    if stage.compute_dtype != BFLOAT16:
        return f"splash attention would multiply {stage.compute_dtype} at the default precision"
    if queries % _BLOCKS[-1] or keys % _BLOCKS[-1]:
        return f"splash attention needs lengths that are multiples of {_BLOCKS[-1]}; got {queries} and {keys}"
    if max(size, value_size) > _LARGEST_HEAD:
        return f"heads of more than {_LARGEST_HEAD} might not fit in a TPU's vector memory"
    if why := why_another_meaning(stage, operands, "splash attention"):
        return why
    return (
        "splash attention takes no bias, or mask that adds a moderate number"
        if needs_bias(stage.scores, operands)
        else None
    )


def _why_slower(stage: AttentionStage, operands: Avals) -> str | None:
    is_dense = _needs_dense_mask(stage.scores, operands)
    return why_mask_is_too_large(operands, "splash attention") if is_dense else None


_KERNEL = Kernel(_kernel, _why_unsupported, _why_slower, needs_plain_jax=True)
KERNELS = dict.fromkeys((AttentionForward, AttentionBackward), (_KERNEL,))
