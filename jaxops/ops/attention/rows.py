"""Which keys each query sees, and the rows that a library's kernel can't be trusted with.

Arrays have one batch axis. Those of the scores are [batch, heads, queries, keys], and may be broadcast.

A query that sees no key is *blind*: its weights are all equal, which a kernel that skips masked blocks won't
give. Under a bias, a row whose scores are all so low that float32 loses their products is *faint*.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays, Avals
from jaxops.base.dtypes import FLOAT16, FLOAT32
from jaxops.ops.attention.formulas import Formulas, is_live
from jaxops.ops.attention.layout import grouped
from jaxops.ops.attention.scores import FAINT_SCORE, HIDING_BIAS, Band, Masking, Scores

# As a row's logsumexp, it leaves every key without weight in a kernel's backward.
WEIGHTLESS = 2.0**40
# A row of a bias is shifted only if its largest is this far from 0. Nearer, rounding it as it is loses less.
_FAR_WIDE_BIAS, _FAR_NARROW_BIAS = 4, 16


def hiding_bias(dtype: np.dtype) -> float:
    """That of JAX's call to cuDNN, which can't subtract numbers near the end of the range."""
    return -(2.0**15) if dtype == FLOAT16 else -(2.0**41)


def needs_bias(scores: Scores, operands: Avals) -> bool:
    """A mask that adds a moderate number is only a bias."""
    return "bias" in operands or (scores.may_be_faint and scores.fill > HIDING_BIAS)


def may_be_uneven(scores: Scores, operands: Avals) -> bool:
    """Whether a bias may hide keys beside a mask, so that a faint row has weight on only some of its keys."""
    masks = ("mask", "key_lengths", "key_segments")
    if "bias" not in operands or (scores.band == Band() and not any(name in operands for name in masks)):
        return False
    return scores.bias_hides or operands["bias"].shape[-3] == 1  # Padding is the same for every head.


def _by_head(array: Array) -> Array:
    return lax.collapse(array, 1, 3)


def seen_within(scores: Scores, band: Band, operands: Arrays) -> Array | None:
    """By this band, and whichever masks are among the operands."""
    seen = Formulas(dataclasses.replace(scores, band=band)).seen(grouped(operands))
    return None if seen is None else _by_head(seen)


def by_query(rows: Array) -> Array:
    """From [batch, heads, queries] to the output's [batch, queries, heads, 1]."""
    return rows.swapaxes(-1, -2)[..., None]


@dataclasses.dataclass(frozen=True)
class Rows:
    """None stands for no row, or for every key."""

    scores: Scores
    seen: Array | None
    blind: Array | None = None
    zeroed: Array | None = None  # Their output is 0, whatever they see.
    # The bias and the masks in one, in the compute dtype, less each row's `shift`.
    bias: Array | None = None
    shift: Array | float = 0.0
    faint: Array | None = None
    # Blind or faint rows that give the query a gradient, because a number was added to hide their keys.
    learning: Array | None = None
    level: Array | None = None  # Those of them whose weights are all equal.

    @classmethod
    def of(cls, scores: Scores, operands: Arrays) -> "Rows":
        tile, seen = grouped(operands), seen_within(scores, scores.band, operands)
        zeroed = ~_by_head(is_live(tile))[..., 0] if "query_lengths" in tile else None
        if "keep" in operands:
            zeroed = ~operands["keep"][..., 0] | (False if zeroed is None else zeroed)
        rows = cls(scores, seen, zeroed=zeroed)
        if needs_bias(scores, operands):
            masked = Formulas(scores).masked(tile, jnp.zeros(tile["keys"].shape, FLOAT32))
            is_narrow = "bias" in operands and operands["bias"].dtype == scores.layer.compute_dtype
            rows = rows._with_bias(_by_head(masked), _FAR_NARROW_BIAS if is_narrow else _FAR_WIDE_BIAS)
            return dataclasses.replace(rows, level=None) if may_be_uneven(scores, operands) else rows
        if seen is None or not scores.may_be_faint:
            return rows
        blind = ~seen.any(-1)
        learning = rows._unless_zeroed(blind) if scores.masking is Masking.ADDS else None
        return dataclasses.replace(rows, blind=blind, learning=learning, level=learning)

    def _unless_zeroed(self, rows: Array) -> Array:
        return rows if self.zeroed is None else rows & ~self.zeroed

    def _with_bias(self, plane: Array, least_shift: float) -> "Rows":
        dtype, largest = self.scores.layer.compute_dtype, plane.max(-1)
        blind = jnp.isneginf(largest)
        shift = jnp.where(blind | (jnp.abs(largest) < least_shift), 0, largest)
        bias = jnp.where(blind[..., None], 0, jnp.maximum(plane - shift[..., None], hiding_bias(dtype)))
        learning = faint = (largest < FAINT_SCORE) & ~blind
        if self.seen is not None and self.scores.masking is not Masking.ADDS:
            learning &= (self.seen & (plane == largest[..., None])).any(-1)
        learning = self._unless_zeroed(learning)
        level = learning & (plane.min(-1) == largest)
        return Rows(
            self.scores, self.seen, blind, self.zeroed, bias.astype(dtype), shift, faint, learning, level
        )

    def _blind_weight(self, operands: Arrays) -> float:
        if self.bias is None and self.scores.fill != -math.inf:
            return 1 / operands["key"].shape[1]
        return 0.0 if "keep" in operands else math.nan

    def output(self, operands: Arrays, out: Array) -> Array:
        """`out` is the kernel's, in float32."""
        if self.blind is not None:
            mean = operands["value"].sum(1, FLOAT32, keepdims=True) * self._blind_weight(operands)
            out = jnp.where(by_query(self.blind), jnp.repeat(mean, out.shape[2] // mean.shape[2], 2), out)
        return out if self.zeroed is None else jnp.where(by_query(self.zeroed), 0, out)

    def statistics(self, operands: Arrays, largest: Array, log_sum: Array) -> Arrays:
        """With those of blind rows put right."""
        largest, keys = largest + self.shift, operands["key"].shape[1]
        lse, fill = largest + log_sum, self.scores.fill

        def where(rows: Array, *values: float) -> list[Array]:
            return [jnp.where(rows, *pair) for pair in zip(values, (largest, log_sum, lse), strict=True)]

        if self.blind is not None and self._blind_weight(operands) > 0:
            largest, log_sum, lse = where(self.blind, fill, math.log(keys), fill + math.log(keys))
        elif self.blind is not None:
            lowest = float(np.finfo(np.float32).min)
            largest, log_sum, lse = where(
                self.blind, lowest, 0 if "keep" in operands else -math.inf, -math.inf
            )
        if "query_lengths" in operands:
            dead = ~_by_head(is_live(grouped(operands)))[..., 0]
            largest, log_sum, lse = where(dead, fill, math.log(keys), fill + math.log(keys))
        return {"largest": largest, "log_sum": log_sum, "lse": lse}

    def kernel_lse(self, lse: Array) -> Array:
        """For the kernel's backward, in which blind and zeroed rows must count for nothing."""
        for rows in (self.blind, self.zeroed):
            lse = lse if rows is None else jnp.where(rows, WEIGHTLESS, lse)
        return lse

    def gradients(self, operands: Arrays, found: Arrays) -> Arrays:
        """Adds what the kernel has left out."""
        found = {name: each.astype(FLOAT32) for name, each in found.items()}
        if self.blind is not None and (weight := self._blind_weight(operands)):
            rows = by_query(self._unless_zeroed(self.blind))
            douts = jnp.where(rows, operands["dout"].astype(FLOAT32) * weight, 0)
            found["dvalue"] += _in_groups(douts, operands).sum((1, 3))[:, None]
        if self.faint is not None and self.learning is not None:
            found["dquery"] = jnp.where(by_query(self.faint & ~self.learning), 0, found["dquery"])
        if self.level is not None:
            dquery, dkey = self._of_level_rows(self.level, operands)
            found["dkey"] += dkey
            found["dquery"] += dquery if self.bias is None else 0
        if "dbias" in found and self.seen is not None and self.scores.masking is Masking.REPLACES:
            found["dbias"] = jnp.where(self.seen, found["dbias"], 0)
        return found

    def _of_level_rows(self, rows: Array, operands: Arrays) -> tuple[Array, Array]:
        """The gradients of the query and the key. With equal weights, they need only small matmuls."""
        dtype, value = self.scores.layer.compute_dtype, operands["value"].astype(FLOAT32)
        centred = (value - value.mean(1, keepdims=True)).astype(dtype)
        dout = _in_groups(jnp.where(by_query(rows), operands["dout"], 0).astype(dtype), operands)

        def small(axes: str, a: Array, b: Array) -> Array:
            product = jnp.einsum(axes, a, b, preferred_element_type=FLOAT32)
            return (product * (self.scores.scale / value.shape[1])).astype(dtype)

        of_keys = small("bskv,bskd->bkvd", centred, operands["key"])
        of_queries = small("btkgv,btkgd->bkvd", dout, _in_groups(operands["query"], operands))
        dquery = lax.collapse(jnp.einsum("btkgv,bkvd->btkgd", dout, of_keys), 2, 4)
        return dquery.astype(FLOAT32), jnp.einsum("bskv,bkvd->bskd", centred, of_queries).astype(FLOAT32)


def _in_groups(array: Array, operands: Arrays) -> Array:
    """[batch, queries, key heads, group, size]"""
    return array.reshape(*array.shape[:2], operands["key"].shape[2], -1, array.shape[3])
