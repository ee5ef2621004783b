"""What cuDNN's attention can't run.

The limits are those of JAX's `check_is_flash_attention`, and of the backward in cudnn-frontend's
scaled_dot_product_flash_attention.h, which JAX doesn't check.
"""

from jaxops.backends import devices
from jaxops.backends.stage import Avals
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, FLOAT16
from jaxops.ops.attention.borrowed import why_another_meaning
from jaxops.ops.attention.rows import may_be_uneven
from jaxops.ops.attention.scores import Scores
from jaxops.ops.attention.stages import AttentionStage

_AMPERE, HOPPER, _BLACKWELL, _BLACKWELL_ULTRA = (8, 0), (9, 0), (10, 0), (10, 3)


def _why_not_sizes(size: int, value_size: int, capability: tuple[int, ...], version: int) -> str | None:
    is_hopper = capability[0] == HOPPER[0]
    is_latent = capability[0] == _BLACKWELL[0] and version >= 91100 and (size, value_size) == (192, 128)
    most = 256 if is_hopper or is_latent else 128
    got = f"got {size} and {value_size}"
    if any(each > most or each % 8 for each in (size, value_size)):
        return f"on this GPU cuDNN's backward needs head sizes that are multiples of 8, at most {most}; {got}"
    if size != value_size and (capability < HOPPER or version < 91000):
        return "values of another head size need Hopper and cuDNN 9.10"
    if is_hopper and 91100 <= version < 91300 and 128 < size < 192 and 64 < value_size < 128:
        return f"cuDNN 9.11 and 9.12 have no backward for these head sizes; {got}"
    return None


def _why_no_soft_cap(keys: int, capability: tuple[int, ...], version: int) -> str | None:
    if capability < HOPPER or version < 91300 or not compat.cudnn_has_score_mod():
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


def why_unsupported(stage: AttentionStage, operands: Avals) -> str | None:
    (queries, _, size), (keys, _, value_size) = operands["query"].shape[-3:], operands["value"].shape[-3:]
    if stage.compute_dtype not in (BFLOAT16, FLOAT16):
        return f"cuDNN's attention needs 16 bits, and this is {stage.compute_dtype}"
    if queries == 1 or keys == 1:
        return "cuDNN's backward needs more than one query and one key"
    if why := why_another_meaning(stage, operands, "cuDNN") or _why_not_here(
        stage.scores, keys, size, value_size
    ):
        return why
    if may_be_uneven(stage.scores, operands) and _why_not_here(stage.scores, keys, 2 * size, 2 * value_size):
        return f"a bias that may hide keys beside a mask needs heads of {2 * size} in cuDNN's backward"
    return None
