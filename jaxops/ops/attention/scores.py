"""The static arguments of attention."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

from jaxops.base.dtypes import working_dtype
from jaxops.ops.linear.layer import Layer

# That of `jax.nn.dot_product_attention`.
DEFAULT_FILL = -0.7 * float(np.finfo(np.float32).max)
# A key whose bias is at most HIDING_BIAS is skipped, unless a row's largest score is under FAINT_SCORE.
# ffi/cpu/attention/kernels.h has the twins of these, and of the range of a float32 exponential.
HIDING_BIAS, FAINT_SCORE, EXPONENT_RANGE = -(2.0**29), -(2.0**27), 88.0
# These broadcast to the scores, [*batch, heads, queries, keys].
PLANES = ("bias", "mask", "keep")


class Band(NamedTuple):
    """A query sees the keys that are from `lower` to `upper` places after it. None sets no limit."""

    lower: int | None = None
    upper: int | None = None

    def __and__(self, other: "Band") -> "Band":
        lowers, uppers = ([end for end in ends if end is not None] for ends in zip(self, other, strict=True))
        return Band(max(lowers, default=None), min(uppers, default=None))

    def within(self, queries: int, keys: int) -> "Band":
        """The same for scores of this size, without the limits that hide nothing."""
        lower, upper = self
        return Band(
            None if lower is None or lower <= 1 - queries else min(lower, keys),
            None if upper is None or upper >= keys - 1 else max(upper, -queries),
        )

    def has_empty_rows(self, queries: int, keys: int) -> bool:
        lower, upper = 1 - queries if self.lower is None else self.lower, self.upper
        return queries - 1 + lower >= keys or (upper is not None and upper < max(lower, 0))


class Masking(enum.IntEnum):
    """What a masked score is. ffi/cpu/attention/kernels.h has its twin."""

    REPLACES = 0  # The fill.
    KEEPS_BIAS = 1  # The fill plus the bias.
    ADDS = 2  # The fill plus the whole score.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """A score is `cap(scale * query . key) + bias`, unless anything masks it."""

    layer: Layer  # For the dtype and the precision of the products.
    scale: float
    cap: float | None = None
    fill: float = DEFAULT_FILL
    masking: Masking = Masking.REPLACES
    band: Band = dataclasses.field(default_factory=Band)
    keep_scale: float = 1.0  # Multiplies the weights that dropout keeps.
    dropout_threshold: int = 0
    # Whether all of a row's scores might be so low that masked keys get weight. Only the data can then say
    # which blocks to skip.
    may_be_faint: bool = True
    bias_hides: bool = False  # Whether the program is known to have put a mask into the bias.

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.layer.compute_dtype)

    @property
    def may_skip(self) -> bool:
        """Whether the fill alone says that a masked key has no weight, outside faint rows."""
        return self.masking is Masking.REPLACES or self.fill <= HIDING_BIAS

    def in_dtype(self, dtype: np.dtype) -> "Scores":
        return dataclasses.replace(self, layer=self.layer.in_dtype(dtype))
