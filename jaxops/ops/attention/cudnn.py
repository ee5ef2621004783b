"""Attention by cuDNN, through JAX. The limits are those of JAX's `check_is_flash_attention`."""

import functools

from jax import Array

from jaxops import compat
from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.dtypes import BFLOAT16, FLOAT16
from jaxops.ops.attention.borrowed import (
    on_one_batch_axis,
    resumed_gradients,
    run_locally,
    why_another_meaning,
)
from jaxops.ops.attention.rule import FACTORS
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage

_AMPERE, _HOPPER, _BLACKWELL_ULTRA = (8, 0), (9, 0), (10, 3)


def _attend(stage: AttentionStage, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
    lower, upper = stage.scores.band
    window = None if lower is None else 1 - lower  # It counts the query's own position.
    return compat.cudnn_attention(query, key, value, stage.scores.scale, upper == 0, window)


def _on_batch(stage: AttentionStage, operands: Arrays) -> Arrays:
    factors = [operands[name].astype(stage.compute_dtype) for name in FACTORS]
    if isinstance(stage, AttentionForward):
        found = dict(zip(("out", "lse"), _attend(stage, *factors), strict=True))
    else:
        out, dout = (operands[name].astype(stage.compute_dtype) for name in ("out", "dout"))
        gradients = resumed_gradients(
            lambda *arrays: _attend(stage, *arrays)[0], factors, [out, operands["lse"]], dout
        )
        found = {f"d{name}": gradient for name, gradient in zip(FACTORS, gradients, strict=True)}
    return {name: found[name] for name in stage.results}


def _kernel(stage: AttentionStage, operands: Arrays) -> Arrays:
    return on_one_batch_axis(functools.partial(run_locally, functools.partial(_on_batch, stage)), operands)


def _why_not_here(size: int, value_size: int) -> str | None:
    version, capability = compat.cudnn_version(), compat.compute_capability()
    if version is None or capability is None:
        return "cuDNN can't be loaded, or no NVIDIA GPU is attached"
    if capability < _AMPERE:
        return f"cuDNN needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    if capability == _BLACKWELL_ULTRA and version < 91100:
        return f"this GPU needs cuDNN 9.11, and this is {version}"
    most = 256 if capability >= _HOPPER else 128
    if any(each > most or each % 8 for each in (size, value_size)):
        return f"cuDNN needs head sizes that are multiples of 8, at most {most}; got {size} and {value_size}"
    if size != value_size and (capability < _HOPPER or version < 91000):
        return "values of another head size need Hopper and cuDNN 9.10"
    return None


def _why_unsupported(stage: AttentionStage, operands: Avals) -> str | None:
    (lower, upper), (queries, _, size) = stage.scores.band, operands["query"].shape[-3:]
    keys, _, value_size = operands["value"].shape[-3:]
    if stage.compute_dtype not in (BFLOAT16, FLOAT16):
        return f"cuDNN's attention needs 16 bits, and this is {stage.compute_dtype}"
    if stage.scores.cap is not None:
        return "cuDNN's attention has no soft cap"
    if (lower, upper) != (None, None) and upper != 0:
        return "cuDNN's window must end at the query's own position"
    if lower is not None and queries > keys:
        return "cuDNN's window needs at least as many keys as queries"
    if queries == 1 or keys == 1:
        return "cuDNN's backward needs more than one query and one key"
    return why_another_meaning(stage, operands, "cuDNN") or _why_not_here(size, value_size)


KERNELS = dict.fromkeys((AttentionForward, AttentionBackward), (Kernel(_kernel, _why_unsupported),))
