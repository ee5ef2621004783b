"""Attention by cuDNN, through JAX.

The limits are those of JAX's `check_is_flash_attention`, and of the backward in cudnn-frontend's
scaled_dot_product_flash_attention.h, which JAX doesn't check.
"""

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
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.ops.attention.borrowed import (
    resumed_gradients,
    run_locally,
    why_another_meaning,
    why_mask_is_too_large,
)
from jaxops.ops.attention.layout import FACTORS
from jaxops.ops.attention.rows import WEIGHTLESS, hiding_bias, needs_bias, seen_within
from jaxops.ops.attention.scores import Band, Scores
from jaxops.ops.attention.shifts import around
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage

_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_ULTRA = (8, 0), (9, 0), (10, 0), (10, 3)
_LENGTHS = ("query_lengths", "key_lengths")


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The masks that cuDNN makes itself, and whether the rest need a bias."""

    band: Band
    has_lengths: bool
    has_bias: bool

    @classmethod
    def of(cls, scores: Scores, operands: Avals) -> "_Plan":
        queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
        is_biased, has_lengths = needs_bias(scores, operands), any(name in operands for name in _LENGTHS)
        # A mask of whole rows is put right afterwards.
        has_mask = "mask" in operands and operands["mask"].shape[-1] > 1
        has_arrays = is_biased or has_mask or "key_segments" in operands
        # A `score_mod` turns its masks off. And a faint row may give its weight to the keys outside the band.
        is_own = scores.cap is None and not (is_biased and scores.fill != -math.inf)
        band = (
            Band(upper=0) if is_own and scores.band.upper == 0 and "first_query" not in operands else Band()
        )
        if band.upper == 0 and (lower := scores.band.lower) is not None and lower <= 0 and queries <= keys:
            is_alone = not (has_arrays or has_lengths)
            band = scores.band if is_alone or (compat.cudnn_version() or 0) >= 91002 else band
        has_bias = (
            has_arrays or band != scores.band or (has_lengths and (not is_own or band.lower is not None))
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


def _attend(scores: Scores, plan: _Plan, lengths: list[Array], *arrays: Array) -> tuple[Array, Array]:
    lower, upper = plan.band
    # Its window counts the query's own position.
    options: dict[str, Any] = {"sliding_window_length": None if lower is None else 1 - lower}
    if scores.cap is not None:
        arrays, options = arrays[:3], {"score_mod": _soft_cap(scores.cap), "score_mod_args": arrays[3:]}
    return compat.cudnn_attention(
        *arrays, scale=scores.scale, is_causal=upper == 0, lengths=lengths, **options
    )


def _bias(stage: AttentionStage, plan: _Plan, operands: Arrays) -> Array:
    """One for all heads, if the masks allow. XLA finds that layers with the same masks can share it too."""
    scores, dtype = stage.scores, stage.compute_dtype
    (_, queries, heads, _), keys = operands["query"].shape, operands["key"].shape[1]
    if (bias := operands.get("bias")) is None:
        masks = {name: each for name, each in operands.items() if name != "blind"}
        seen = seen_within(scores, Band() if plan.band == scores.band else scores.band, masks)
        assert seen is not None
        seen = seen | operands["blind"][..., None] if "blind" in operands else seen
        bias = jnp.where(seen, 0, hiding_bias(dtype)).astype(dtype if scores.cap is None else FLOAT32)
    # JAX tests the gradient of a bias that heads share only from Hopper on.
    has_heads = "dbias" in stage.results and (devices.compute_capability() or _AMPERE) < _HOPPER
    return jnp.broadcast_to(bias, (len(bias), heads if has_heads else bias.shape[1], queries, keys))


def _even(array: Array, axes: tuple[int, ...], filler: float = 0) -> Array:
    widths = [(0, size % 2 * (axis in axes), 0) for axis, size in enumerate(array.shape)]
    return lax.pad(array, np.array(filler, array.dtype), widths)


def _on_batch(stage: AttentionStage, plan: _Plan, operands: Arrays) -> Arrays:
    (batch, queries, *_), keys = operands["query"].shape, operands["key"].shape[1]
    # With a bias it needs even lengths.
    even = _even if plan.has_bias else lambda array, *_: array
    inputs = [even(operands[name], (1,)) for name in FACTORS]
    if plan.has_bias:
        inputs.append(
            _even(_even(_bias(stage, plan, operands), (2,)), (3,), hiding_bias(stage.compute_dtype))
        )
    lengths = [
        jnp.clip(operands.get(name, jnp.full(batch, size, np.int32)), 1, size)
        for name, size in zip(_LENGTHS, (queries, keys), strict=True)
        if plan.has_lengths
    ]
    attend = functools.partial(_attend, stage.scores, plan, lengths)
    if isinstance(stage, AttentionForward):
        out, lse = attend(*inputs)
        return {"out": out[:, :queries], "lse": lse[..., :queries]}
    saved = [even(operands["out"], (1,)), even(operands["lse"], (2,), WEIGHTLESS)]
    dout = even(operands["dout"], (1,))
    dquery, dkey, dvalue, *dbias = resumed_gradients(lambda *arrays: attend(*arrays)[0], inputs, saved, dout)
    found = {"dquery": dquery[:, :queries], "dkey": dkey[:, :keys], "dvalue": dvalue[:, :keys]}
    return found | ({"dbias": dbias[0][..., :queries, :keys]} if "dbias" in stage.results else {})


def _kernel(stage: AttentionStage, operands: Arrays) -> Arrays:
    plan = _Plan.of(stage.scores, operands)
    return around(
        lambda _, inputs: run_locally(functools.partial(_on_batch, stage, plan), inputs), stage, operands
    )


def _why_not_sizes(size: int, value_size: int, capability: tuple[int, ...], version: int) -> str | None:
    is_hopper = capability[0] == _HOPPER[0]
    is_latent = capability[0] == _BLACKWELL[0] and version >= 91100 and (size, value_size) == (192, 128)
    most = 256 if is_hopper or is_latent else 128
    got = f"got {size} and {value_size}"
    if any(each > most or each % 8 for each in (size, value_size)):
        return f"on this GPU cuDNN's backward needs head sizes that are multiples of 8, at most {most}; {got}"
    if size != value_size and (capability < _HOPPER or version < 91000):
        return "values of another head size need Hopper and cuDNN 9.10"
    if is_hopper and 91100 <= version < 91300 and 128 < size < 192 and 64 < value_size < 128:
        return f"cuDNN 9.11 and 9.12 have no backward for these head sizes; {got}"
    return None


def _why_no_soft_cap(keys: int, capability: tuple[int, ...], version: int) -> str | None:
    if capability < _HOPPER or version < 91300 or not compat.cudnn_has_score_mod():
        return "a soft cap in cuDNN needs Hopper, cuDNN 9.13 and JAX 0.12.1"
    if keys % 128 and version <= 91500:  # It would add a padding mask, which a `score_mod` rules out.
        return f"up to cuDNN 9.15, a soft cap needs a multiple of 128 keys; got {keys}"
    return None


def _why_not_here(scores: Scores, keys: int, size: int, value_size: int) -> str | None:
    """The forward has the backward's limits too, since only the two together are worth using."""
    version, capability = compat.cudnn_version(), devices.compute_capability()
    if version is None or capability is None:
        return "cuDNN can't be loaded, or no NVIDIA GPU is attached or described by the mesh"
    if capability < _AMPERE:
        return f"cuDNN needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    if capability == _BLACKWELL_ULTRA and version < 91100:
        return f"this GPU needs cuDNN 9.11, and this is {version}"
    if version in (91000, 91001):
        return "cuDNN 9.10.0 and 9.10.1 refuse attention's backward, which 9.10.2 takes"
    if scores.cap is not None and (why := _why_no_soft_cap(keys, capability, version)):
        return why
    if why := _why_not_sizes(size, value_size, capability, version):
        return why
    if (size > 128 or size != value_size or scores.cap is not None) and not compat.cudnn_finds_hopper():
        return "for these head sizes or a soft cap, JAX requires that a Hopper GPU or newer is attached"
    return None


def _why_unsupported(stage: AttentionStage, operands: Avals) -> str | None:
    (queries, _, size), (keys, _, value_size) = operands["query"].shape[-3:], operands["value"].shape[-3:]
    if stage.compute_dtype not in (BFLOAT16, FLOAT16):
        return f"cuDNN's attention needs 16 bits, and this is {stage.compute_dtype}"
    if queries == 1 or keys == 1:
        return "cuDNN's backward needs more than one query and one key"
    return why_another_meaning(stage, operands, "cuDNN") or _why_not_here(
        stage.scores, keys, size, value_size
    )


def _why_slower(stage: AttentionStage, operands: Avals) -> str | None:
    return why_mask_is_too_large(operands, "cuDNN") if _Plan.of(stage.scores, operands).has_bias else None


KERNELS = dict.fromkeys(
    (AttentionForward, AttentionBackward), (Kernel(_kernel, _why_unsupported, _why_slower),)
)
