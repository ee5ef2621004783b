"""As much of pivot.py as can be done around a library's kernel, which stores only a rounded output.

- An offset that the keys or the values share is taken away, if that is exact. The forward does so only where
  every query sees every key, so no output depends on a key that its query can't see.
- If every query sees the first key, which is where trained models put their sink, that is the pivot. The
  kernel gets zeros for its value, and its part of the output is added in float32.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import FLOAT32, rounded_in_float32
from jaxops.ops.attention.formulas import capped
from jaxops.ops.attention.pivot import NO_PIVOT, with_remainder
from jaxops.ops.attention.stages import AttentionForward, AttentionStage

# query, key, value -> out, lse; or the same with out, lse, dout -> dquery, dkey, dvalue. And any segments.
Library = Callable[[AttentionStage, Arrays], Arrays]
# Beyond this, a score computed here and the kernel's own differ too much to give the pivot's weight.
_LARGEST_SCORE = 2.0**11


def exact_offset(array: Array) -> Array:
    """For each channel, a number near the middle of its values that can be taken from all without rounding.

    It is a multiple of the largest one's ulp, and leaves none larger than it was.
    """
    low, high = (extreme(array, -3, keepdims=True).astype(FLOAT32) for extreme in (jnp.min, jnp.max))
    offset = jnp.clip(low / 2 + high / 2, 2 * jnp.minimum(high, 0), 2 * jnp.maximum(low, 0))
    _, exponent = jnp.frexp(jnp.maximum(-low, high))
    ulp = jnp.ldexp(np.float32(1), exponent - 1 - jnp.finfo(array.dtype).nmant)
    offset = rounded_in_float32(jnp.trunc(offset / ulp) * ulp, array.dtype)
    return jnp.where(jnp.isfinite(offset), offset, 0)


def _dot(a: Array, b: Array) -> Array:
    return (a.astype(FLOAT32) * b.astype(FLOAT32)).sum(-1, keepdims=True)


def _by_head(rows: Array) -> Array:
    """From [..., queries, heads, 1] to the statistics' [..., heads, queries]."""
    return rows[..., 0].swapaxes(-1, -2)


def _by_query(statistic: Array) -> Array:
    return statistic.swapaxes(-1, -2)[..., None]


@dataclasses.dataclass
class _Shifted:
    stage: AttentionStage
    inputs: Arrays  # The library's.
    sees_first: bool
    score_offset: Array | float = 0.0
    value_offset: Array | float = 0.0

    @classmethod
    def of(cls, stage: AttentionStage, operands: Arrays) -> "_Shifted":
        scores, dtype = stage.scores, stage.compute_dtype
        inputs = {name: operands[name].astype(dtype) for name in ("query", "key", "value")}
        segments = {name: operands[name] for name in ("query_segments", "key_segments") if name in operands}
        self = cls(stage, inputs | segments, sees_first=scores.band.lower is None and not segments)
        sees_all = self.sees_first and scores.band.upper is None
        if scores.cap is None and (sees_all or not isinstance(stage, AttentionForward)):
            self.score_offset = _dot(inputs["query"], self._centre("key")) * scores.scale
        if sees_all:
            self.value_offset = self._centre("value")
        return self

    def _centre(self, name: str) -> Array:
        array = self.inputs[name]
        self.inputs[name] = array - (offset := exact_offset(array)).astype(array.dtype)
        return self.for_each_head(offset)

    def for_each_head(self, row: Array) -> Array:
        return jnp.repeat(row, self.inputs["query"].shape[-2] // row.shape[-2], -2)

    def grouped(self, array: Array) -> Array:
        """[..., queries, key heads, group, size]"""
        return array.reshape(*array.shape[:-2], self.inputs["key"].shape[-2], -1, array.shape[-1])

    def first(self, name: str) -> Array:
        return self.for_each_head(self.inputs[name][..., :1, :, :].astype(FLOAT32))

    def first_scores(self) -> tuple[Array, Array | float]:
        """And the cap's slope."""
        scores = self.stage.scores
        return capped(_dot(self.inputs["query"], self.first("key")) * scores.scale, scores.cap)


def _is_first(keys: Array) -> Array:
    return lax.broadcasted_iota(np.int32, keys.shape, keys.ndim - 3) == 0


def _weight(score: Array, lse: Array) -> Array:
    return jnp.exp(jnp.minimum(score - lse, 0))


def _forward(library: Library, shifted: _Shifted) -> Arrays:
    stage, inputs = shifted.stage, dict(shifted.inputs)
    if shifted.sees_first:
        score, _ = shifted.first_scores()
        is_apart = ~shifted.grouped(jnp.abs(score) > _LARGEST_SCORE).any((-4, -2), keepdims=True)[..., 0]
        inputs["value"] = jnp.where(is_apart & _is_first(inputs["value"]), 0, inputs["value"])
    found = library(stage, inputs)
    out, lse = found["out"].astype(FLOAT32), _by_query(found["lse"])
    if shifted.sees_first:
        out += jnp.where(shifted.for_each_head(is_apart), _weight(score, lse) * shifted.first("value"), 0)
    offset = jnp.asarray(shifted.value_offset, FLOAT32)
    results = with_remainder(out + offset, offset, out, stage.compute_dtype)
    rows = {
        "unit": results["unit"],
        "pivot": jnp.full(lse.shape, 0 if shifted.sees_first else NO_PIVOT, NO_PIVOT.dtype),
        "largest": jnp.broadcast_to(shifted.score_offset, lse.shape),
        "log_sum": lse,
        "lse": shifted.score_offset + lse,
    }
    return results | {name: _by_head(row) for name, row in rows.items()}


def _backward(library: Library, shifted: _Shifted, operands: Arrays) -> Arrays:
    stage, dtype = shifted.stage, shifted.stage.compute_dtype
    remainder = operands["remainder"].astype(FLOAT32) * _by_query(operands["unit"])
    out = operands["out"].astype(FLOAT32) - shifted.value_offset
    given, dout = rounded_in_float32(out + remainder, dtype), operands["dout"].astype(dtype)
    lse = _by_query(operands["largest"]) - shifted.score_offset + _by_query(operands["log_sum"])
    found = library(stage, shifted.inputs | {"out": given.astype(dtype), "dout": dout, "lse": _by_head(lse)})
    if not shifted.sees_first:
        return found
    # By how much the kernel overstates the gradient of the first key's product.
    score, slope = shifted.first_scores()
    error = _weight(score, lse) * _dot(dout, out - given + remainder) * (slope * stage.scores.scale)
    first_dkey = shifted.grouped(error * shifted.inputs["query"].astype(FLOAT32)).sum((-4, -2))
    dquery, dkey = (found[name].astype(FLOAT32) for name in ("dquery", "dkey"))
    return found | {
        "dquery": dquery - error * shifted.first("key"),
        "dkey": jnp.where(_is_first(dkey), dkey - first_dkey[..., None, :, :], dkey),
    }


def around(library: Library, stage: AttentionStage, operands: Arrays) -> Arrays:
    shifted = _Shifted.of(stage, operands)
    if isinstance(stage, AttentionForward):
        return rounded(stage, _forward(library, shifted))
    return rounded(stage, _backward(library, shifted, operands))
