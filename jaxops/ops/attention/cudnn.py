"""Attention by cuDNN, through JAX.

The limits are those of JAX's `check_is_flash_attention`, and of the backward in cudnn-frontend's
scaled_dot_product_flash_attention.h, which JAX doesn't check.
"""

import functools

from jax import Array

from jaxops.backends.stage import Arrays, Avals, Kernel
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, FLOAT16
from jaxops.ops.attention.borrowed import (
    on_one_batch_axis,
    resumed_gradients,
    run_locally,
    why_another_meaning,
)
from jaxops.ops.attention.rule import FACTORS
from jaxops.ops.attention.shifts import around
from jaxops.ops.attention.stages import AttentionBackward, AttentionForward, AttentionStage

_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_ULTRA = (8, 0), (9, 0), (10, 0), (10, 3)


def _attend(stage: AttentionStage, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
    lower, upper = stage.scores.band
    window = None if lower is None else 1 - lower  # It counts the query's own position.
    return compat.cudnn_attention(query, key, value, stage.scores.scale, upper == 0, window)


def _on_batch(stage: AttentionStage, operands: Arrays) -> Arrays:
    factors = [operands[name] for name in FACTORS]
    if isinstance(stage, AttentionForward):
        return dict(zip(("out", "lse"), _attend(stage, *factors), strict=True))
    saved = [operands["out"], operands["lse"]]
    gradients = resumed_gradients(
        lambda *arrays: _attend(stage, *arrays)[0], factors, saved, operands["dout"]
    )
    return {f"d{name}": gradient for name, gradient in zip(FACTORS, gradients, strict=True)}


def _library(stage: AttentionStage, operands: Arrays) -> Arrays:
    return on_one_batch_axis(functools.partial(run_locally, functools.partial(_on_batch, stage)), operands)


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


def _why_not_here(size: int, value_size: int) -> str | None:
    """The forward has the backward's limits too, since only the two together are worth using."""
    version, capability = compat.cudnn_version(), compat.compute_capability()
    if version is None or capability is None:
        return "cuDNN can't be loaded, or no NVIDIA GPU is attached"
    if capability < _AMPERE:
        return f"cuDNN needs compute capability 8.0, and this GPU has {capability[0]}.{capability[1]}"
    if capability == _BLACKWELL_ULTRA and version < 91100:
        return f"this GPU needs cuDNN 9.11, and this is {version}"
    if version in (91000, 91001):
        return "cuDNN 9.10.0 and 9.10.1 refuse attention's backward, which 9.10.2 takes"
    return _why_not_sizes(size, value_size, capability, version)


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


_KERNEL = Kernel(functools.partial(around, _library), _why_unsupported)
KERNELS = dict.fromkeys((AttentionForward, AttentionBackward), (_KERNEL,))
