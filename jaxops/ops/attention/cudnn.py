"""Attention by cuDNN, called as JAX's own tests on GPUs call it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends import devices
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base import compat
from jaxops.base.dtypes import FLOAT32
from jaxops.ops.attention.borrowed import (
    resumed_gradients,
    run_locally,
    why_mask_is_too_large,
)
from jaxops.ops.attention.cudnn_limits import HOPPER, why_unsupported
from jaxops.ops.attention.layout import FACTORS
from jaxops.ops.attention.rows import WEIGHTLESS, hiding_bias, needs_bias, seen_within
from jaxops.ops.attention.scores import Band, Scores
from jaxops.ops.attention.shifts import around
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage

_LENGTHS = ("query_lengths", "key_lengths")


@dataclasses.dataclass(frozen=True)
class _OwnMasks:
    """The masks that cuDNN makes itself, and whether the rest need a bias."""

    band: Band
    has_lengths: bool
    has_bias: bool

    @classmethod
    def of(cls, scores: Scores, operands: Avals) -> "_OwnMasks":
        queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
        is_biased, has_lengths = needs_bias(scores, operands), any(name in operands for name in _LENGTHS)
        # A mask of whole rows is put right afterwards.
        has_mask = "mask" in operands and operands["mask"].shape[-1] > 1
        has_arrays = is_biased or has_mask or "key_segments" in operands
        # A `score_mod` turns its masks off. And a faint row may give its weight to the keys outside the band.
        has_band = scores.cap is None and not (is_biased and scores.fill != -math.inf)
        band = (
            Band(upper=0) if has_band and scores.band.upper == 0 and "first_query" not in operands else Band()
        )
        if band.upper == 0 and (lower := scores.band.lower) is not None and lower <= 0 and queries <= keys:
            is_alone = not (has_arrays or has_lengths)
            band = scores.band if is_alone or (compat.cudnn_version() or 0) >= 91002 else band
        # JAX needs even lengths. The key that is added must be hidden.
        has_lengths |= keys % 2 == 1 and not (band.upper == 0 and queries <= keys)
        has_bias = (
            has_arrays or band != scores.band or (has_lengths and (not has_band or band.lower is not None))
        )
        has_bias |= has_lengths and "first_query" in operands
        return cls(band, has_lengths and not has_bias, has_bias)


@jax.custom_jvp
def _tanh(z: Array) -> Array:
    return lax.tanh(z)


# JAX's own rule subtracts from a constant, on which XLA's cudnn_sdpa_score_mod.cc aborts.
_tanh.defjvps(lambda dz, tanh, z: dz - dz * tanh * tanh)


def _soft_cap(cap: float) -> Callable[..., Array]:
    def soft_cap(z: Array, *bias: Array) -> Array:
        """JAX's docs and cuDNN's source disagree on whether its own bias comes first, so it gets none."""
        return functools.reduce(lax.add, bias, _tanh(z * np.float32(1 / cap)) * np.float32(cap))

    return soft_cap


def _attend(scores: Scores, own: _OwnMasks, lengths: list[Array], *arrays: Array) -> tuple[Array, Array]:
    lower, upper = own.band
    # Its window counts the query's own position.
    options: dict[str, Any] = {"sliding_window_length": None if lower is None else 1 - lower}
    if scores.cap is not None:
        arrays, options = arrays[:3], {"score_mod": _soft_cap(scores.cap), "score_mod_args": arrays[3:]}
    return compat.cudnn_attention(
        *arrays, scale=scores.scale, is_causal=upper == 0, lengths=lengths, **options
    )


def _bias(stage: AttentionStage, own: _OwnMasks, operands: Arrays) -> Array:
    """One for all heads, if the masks allow. XLA finds that layers with the same masks can share it too."""
    scores, dtype = stage.scores, stage.compute_dtype
    (_, queries, heads, _), keys = operands["query"].shape, operands["key"].shape[1]
    if (bias := operands.get("bias")) is None:
        masks = {name: each for name, each in operands.items() if name != "blind"}
        seen = seen_within(scores, Band() if own.band == scores.band else scores.band, masks)
        seen = jnp.ones((1,) * 4, bool) if seen is None else seen
        seen = seen | operands["blind"][..., None] if "blind" in operands else seen
        bias = jnp.where(seen, 0, hiding_bias(dtype)).astype(dtype if scores.cap is None else FLOAT32)
    # JAX tests the gradient of a bias that heads share only from Hopper on.
    has_heads = "dbias" in stage.results and (devices.compute_capability() or ()) < HOPPER
    return jnp.broadcast_to(bias, (len(bias), heads if has_heads else bias.shape[1], queries, keys))


def _even(array: Array, axes: tuple[int, ...], filler: float = 0) -> Array:
    widths = [(0, size % 2 * (axis in axes), 0) for axis, size in enumerate(array.shape)]
    return lax.pad(array, np.array(filler, array.dtype), widths)


def _on_batch(stage: AttentionStage, own: _OwnMasks, operands: Arrays) -> Arrays:
    (batch, queries, *_), keys = operands["query"].shape, operands["key"].shape[1]
    inputs = [_even(operands[name], (1,)) for name in FACTORS]
    if own.has_bias:
        inputs.append(_even(_even(_bias(stage, own, operands), (2,)), (3,), hiding_bias(stage.compute_dtype)))
    lengths = [
        jnp.clip(operands.get(name, jnp.full(batch, size, np.int32)), 1, size)
        for name, size in zip(_LENGTHS, (queries, keys), strict=True)
        if own.has_lengths
    ]
    attend = functools.partial(_attend, stage.scores, own, lengths)
    if isinstance(stage, AttentionForward):
        out, lse = attend(*inputs)
        return {"out": out[:, :queries], "lse": lse[..., :queries]}
    saved = [_even(operands["out"], (1,)), _even(operands["lse"], (2,), WEIGHTLESS)]
    dout = _even(operands["dout"], (1,))
    dquery, dkey, dvalue, *dbias = resumed_gradients(lambda *arrays: attend(*arrays)[0], inputs, saved, dout)
    found = {"dquery": dquery[:, :queries], "dkey": dkey[:, :keys], "dvalue": dvalue[:, :keys]}
    return found | ({"dbias": dbias[0][..., :queries, :keys]} if "dbias" in stage.results else {})


def _kernel(stage: AttentionStage, operands: Arrays) -> Arrays:
    own = _OwnMasks.of(stage.scores, operands)
    return around(
        lambda _, inputs: run_locally(functools.partial(_on_batch, stage, own), inputs), stage, operands
    )


def _why_slower(stage: AttentionStage, operands: Avals) -> str | None:
    return why_mask_is_too_large(operands, "cuDNN") if _OwnMasks.of(stage.scores, operands).has_bias else None


KERNELS = dict.fromkeys(
    (AttentionForward, AttentionBackward),
    (Kernel(_kernel, why_unsupported, _why_slower, needs_plain_jax=True),),
)
