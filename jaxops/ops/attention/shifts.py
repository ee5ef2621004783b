"""As much of pivot.py as can be done around a library's kernel, which stores only a rounded output.

- An offset that the keys or the values share is taken away, if that is exact. The forward does so only where
  every query sees every key, so no output depends on a key that its query can't see.
- The first key that any query sees, which is where trained models put their sink, is the pivot. The kernel
  gets zeros for its value, and its part of the output is added in float32.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.backends.xla import rounded
from jaxops.base.dtypes import FLOAT32, rounded_in_float32
from jaxops.ops.attention.borrowed import on_one_batch_axis
from jaxops.ops.attention.formulas import capped
from jaxops.ops.attention.layout import FACTORS, summed_to
from jaxops.ops.attention.pivot import NO_PIVOT, with_remainder
from jaxops.ops.attention.rows import Rows, by_query, may_be_uneven
from jaxops.ops.attention.stages import AttentionForward, AttentionStage

# The stage's operands on one batch axis -> out, lse; or the same with out, lse, dout -> the gradients.
# A "bias" among them has all the masks in it. Rows that are "blind" may be given any keys.
Library = Callable[[AttentionStage, Arrays], Arrays]
# Beyond this, a score computed here and the kernel's own differ too much to give the pivot's weight.
_LARGEST_SCORE = 2.0**11


def exact_offset(array: Array, counts: Array | None = None) -> Array:
    """For each channel, a number near the middle of its values that can be taken from all without rounding.

    It is a multiple of the largest one's ulp, and leaves none larger than it was.
    """
    low = jnp.min(array, -3, keepdims=True, where=counts, initial=np.inf).astype(FLOAT32)
    high = jnp.max(array, -3, keepdims=True, where=counts, initial=-np.inf).astype(FLOAT32)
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


@dataclasses.dataclass
class _Shifted:
    stage: AttentionStage
    rows: Rows
    inputs: Arrays  # The library's.
    pivot: Array | None = None  # [batch or 1, 1, 1, 1]
    score_offset: Array | float = 0.0
    value_offset: Array | None = None

    @classmethod
    def of(cls, stage: AttentionStage, operands: Arrays) -> "_Shifted":
        scores, rows = stage.scores, Rows.of(stage.scores, operands)
        extras = {"bias": rows.bias, "blind": rows.blind}
        self = cls(stage, rows, operands | {name: each for name, each in extras.items() if each is not None})
        if rows.faint is not None:
            self.inputs["query"] = jnp.where(by_query(rows.faint), 0, operands["query"])
        is_read = None  # For each key, whether any query sees it.
        if rows.seen is not None and rows.blind is not None:
            is_read = rows.seen.any((1, 2))[..., None, None]
        if scores.band.lower is None:
            self.pivot = jnp.zeros((1,) * 4, np.int32) if is_read is None else _first_true(is_read)
        is_read = is_read if rows.bias is None else None  # A faint row gives weight to any key.
        sees_all = rows.seen is None and rows.bias is None and rows.zeroed is None
        if scores.cap is None and (sees_all or not isinstance(stage, AttentionForward)):
            self.score_offset = (
                _by_head(_dot(self.inputs["query"], self._centre("key", is_read))) * scores.scale
            )
        if sees_all:
            self.value_offset = self._centre("value")
        if is_read is not None:  # A kernel that adds its mask would spread their junk.
            self.inputs["key"] = jnp.where(is_read, self.inputs["key"], 0)
        return self

    def _centre(self, name: str, counts: Array | None = None) -> Array:
        array = self.inputs[name]
        self.inputs[name] = array - (offset := exact_offset(array, counts)).astype(array.dtype)
        return self.for_each_head(offset)

    def for_each_head(self, row: Array) -> Array:
        return jnp.repeat(row, self.inputs["query"].shape[-2] // row.shape[-2], -2)

    def grouped(self, array: Array) -> Array:
        """[batch, queries, key heads, group, size]"""
        return array.reshape(*array.shape[:-2], self.inputs["key"].shape[-2], -1, array.shape[-1])

    def _at_pivot(self, array: Array, axis: int) -> Array:
        assert self.pivot is not None
        if self.rows.seen is None or self.rows.blind is None or array.shape[axis] == 1:
            return lax.slice_in_dim(array, 0, 1, axis=axis)
        return jnp.take_along_axis(array, self.pivot, axis, mode="promise_in_bounds")

    def of_pivot(self, name: str) -> Array:
        return self.for_each_head(self._at_pivot(self.inputs[name], 1).astype(FLOAT32))

    def is_pivot(self, keys: Array) -> Array:
        assert self.pivot is not None
        return lax.broadcasted_iota(np.int32, keys.shape, 1) == self.pivot

    def pivot_scores(self) -> tuple[Array, Array | float]:
        """They are -inf where the pivot is masked. And the cap's slope."""
        scores, rows = self.stage.scores, self.rows
        z, slope = capped(_dot(self.inputs["query"], self.of_pivot("key")) * scores.scale, scores.cap)
        if rows.bias is not None:
            bias = self._at_pivot(rows.bias, 3).swapaxes(1, 2).astype(FLOAT32)
            return jnp.where(bias < -_LARGEST_SCORE * 8, -np.inf, z + bias), slope
        if rows.seen is not None:
            z = jnp.where(self._at_pivot(rows.seen, 3).swapaxes(1, 2), z, -np.inf)
        return z, slope


def _first_true(is_read: Array) -> Array:
    return lax.argmax(is_read, 1, np.int32)[:, None]


def _weight(score: Array, lse: Array) -> Array:
    return jnp.where(jnp.isneginf(score), 0, jnp.exp(jnp.minimum(score - by_query(lse), 0)))


def _forward(library: Library, shifted: _Shifted, operands: Arrays) -> Arrays:
    stage, rows, inputs = shifted.stage, shifted.rows, dict(shifted.inputs)
    if shifted.pivot is not None:
        score, _ = shifted.pivot_scores()
        is_large = (jnp.abs(score) > _LARGEST_SCORE) & ~jnp.isneginf(score)
        is_apart = ~shifted.grouped(is_large).any((-4, -2), keepdims=True)[..., 0]
        inputs["value"] = jnp.where(is_apart & shifted.is_pivot(inputs["value"]), 0, inputs["value"])
    found = library(stage, inputs)
    out, lse = found["out"].astype(FLOAT32), found["lse"]
    pivot = jnp.full(lse.shape, NO_PIVOT)
    if shifted.pivot is not None:
        weight = _weight(score, rows.kernel_lse(lse))
        out += jnp.where(
            shifted.for_each_head(is_apart) & (weight != 0), weight * shifted.of_pivot("value"), 0
        )
        pivot = _by_head(jnp.where(weight > 0, shifted.pivot, NO_PIVOT))
    offset = jnp.zeros((), FLOAT32) if shifted.value_offset is None else shifted.value_offset
    beyond = rows.output(operands, out)
    results = with_remainder(beyond + offset, offset, beyond, stage.dtypes.get("out", FLOAT32))
    largest = jnp.broadcast_to(shifted.score_offset, lse.shape)
    return (
        results
        | rows.statistics(operands, largest, lse)
        | {"unit": _by_head(results["unit"]), "pivot": pivot}
    )


def _with_faint_queries(library: Library, faint: Array, stage: AttentionStage, inputs: Arrays) -> Arrays:
    """Faint rows' queries go beside the others, against keys of 0, to reach `dkey` but not the scores."""
    size, value_size = inputs["key"].shape[-1], inputs["value"].shape[-1]
    beside = {name: jnp.zeros_like(inputs[name]) for name in ("key", "value", "out", "dout")} | {
        "query": faint
    }
    found = library(
        stage, inputs | {name: jnp.concatenate([inputs[name], x], -1) for name, x in beside.items()}
    )
    return found | {
        "dquery": found["dquery"][..., :size],
        "dkey": found["dkey"][..., :size].astype(FLOAT32) + found["dkey"][..., size:].astype(FLOAT32),
        "dvalue": found["dvalue"][..., :value_size],
    }


def _backward(library: Library, shifted: _Shifted, operands: Arrays) -> Arrays:
    stage, rows, dtype = shifted.stage, shifted.rows, shifted.stage.compute_dtype
    remainder = operands["remainder"].astype(FLOAT32) * by_query(operands["unit"])
    out = operands["out"].astype(FLOAT32)
    if shifted.value_offset is None:
        given = operands["out"] if operands["out"].dtype == dtype else rounded_in_float32(out, dtype)
    else:
        out -= shifted.value_offset
        given = rounded_in_float32(out + remainder, dtype)
    dout = operands["dout"].astype(dtype)
    lse = rows.kernel_lse(operands["largest"] - rows.shift - shifted.score_offset + operands["log_sum"])
    if rows.learning is not None and may_be_uneven(stage.scores, operands):
        faint = jnp.where(by_query(rows.learning), operands["query"], 0)
        library = functools.partial(_with_faint_queries, library, faint)
    found = library(stage, shifted.inputs | {"out": given.astype(dtype), "dout": dout, "lse": lse})
    if shifted.pivot is not None:
        # By how much the kernel overstates the gradient of the pivot's score.
        score, slope = shifted.pivot_scores()
        weight = _weight(score, lse)
        excess = jnp.where(weight != 0, weight * _dot(dout, out - given.astype(FLOAT32) + remainder), 0)
        error = excess * (slope * stage.scores.scale)
        of_key = shifted.grouped(error * shifted.inputs["query"].astype(FLOAT32)).sum((-4, -2))
        dquery, dkey = (found[name].astype(FLOAT32) for name in ("dquery", "dkey"))
        found["dquery"] = dquery - error * shifted.of_pivot("key")
        found["dkey"] = jnp.where(shifted.is_pivot(dkey), dkey - of_key[:, None], dkey)
    return rows.gradients(operands, found)


def _on_batch(library: Library, stage: AttentionStage, operands: Arrays) -> Arrays:
    operands = operands | {name: operands[name].astype(stage.compute_dtype) for name in FACTORS}
    run = _forward if isinstance(stage, AttentionForward) else _backward
    return run(library, _Shifted.of(stage, operands), operands)


def around(library: Library, stage: AttentionStage, operands: Arrays) -> Arrays:
    found = on_one_batch_axis(functools.partial(_on_batch, library, stage), operands)
    if "dbias" in found:
        found["dbias"] = summed_to(found["dbias"], operands["bias"].shape)
    return rounded(stage, found)
