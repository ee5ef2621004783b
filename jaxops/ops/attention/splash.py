"""Attention on a TPU, by JAX's splash attention."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.attention.borrowed import (
    on_one_batch_axis,
    resumed_gradients,
    run_locally,
    why_another_meaning,
)
from jaxops.ops.attention.shifts import around
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage

_BLOCKS = (512, 256, 128)  # Multiples of the lanes, as it requires.
_LARGEST_HEAD = 256


def _splash(stage: AttentionStage, operands: Avals, gives_lse: bool) -> Any:
    """For [heads, length, size]."""
    (queries, heads, _), keys = operands["query"].shape[-3:], operands["key"].shape[-3]
    (lower, upper), shape = stage.scores.band, (queries, keys)
    mask: Any = splash.FullMask(shape)
    if (lower, upper) != (None, None):
        mask = splash.LocalMask(shape, (None if lower is None else -lower, upper), 0)
    rows, cols = (next(block for block in _BLOCKS if length % block == 0) for length in shape)
    sizes: dict[str, Any] = {
        f"block_{side}{stage}": block
        for side, block in (("q", rows), ("kv", cols))
        for stage in ("", "_dq", "_dkv")
    }
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        save_residuals=gives_lse,
        attn_logits_soft_cap=stage.scores.cap,
    )


def _scaled(query: Array, key: Array, scale: float) -> tuple[Array, Array]:
    """It has no scale of its own. A scaled query that bfloat16 can't hold is split into two, side by side."""
    exact = query.astype(FLOAT32) * scale
    if abs(math.frexp(scale)[0]) == 0.5:
        return exact.astype(query.dtype), key
    high = jax.lax.reduce_precision(exact, 8, 7)
    return jnp.concatenate([high, exact - high], -1).astype(query.dtype), jnp.concatenate([key, key], -1)


def _on_example(stage: AttentionStage, operands: Arrays) -> Arrays:
    size, scale = operands["query"].shape[-1], stage.scores.scale
    by_head = {name: array.swapaxes(0, 1) for name, array in operands.items() if array.ndim == 3}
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
    example = functools.partial(run_locally, functools.partial(_on_example, stage))
    return on_one_batch_axis(functools.partial(jax.lax.map, example), operands)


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
    return why_another_meaning(stage, operands, "splash attention", ["key_segments"])


_KERNEL = Kernel(functools.partial(around, _library), _why_unsupported, needs_plain_jax=True)
KERNELS = dict.fromkeys((AttentionForward, AttentionBackward), (_KERNEL,))
