"""Attention and its gradients on one tile of the scores, which may be all of them. layout.py has the axes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dtypes import FLOAT16
from jaxops.ops.attention.layout import summed_to
from jaxops.ops.attention.scores import Scores
from jaxops.ops.dropout.mask import random_bits
from jaxops.ops.linear.xla import rounded_to

_SCORES, _MIX, _BY_KEY = "...gtd,...sd->...gts", "...gts,...sd->...gtd", "...gts,...gtd->...sd"
# What the largest factor is scaled to before float16 rounds it, so that small ones stay normal numbers.
_FLOAT16_PEAK = 2.0**14


@dataclasses.dataclass(frozen=True)
class Formulas:
    scores: Scores
    # Whether the products take 16-bit operands, as matrix units need. If not, the weights are never rounded.
    is_narrow: bool = False

    def _factor(self, array: Array) -> Array:
        dtype = self.scores.layer.compute_dtype
        return array.astype(dtype) if self.is_narrow else rounded_to(array, dtype)

    def _product(self, axes: str, a: Array, b: Array, peak: Any = None) -> Array:
        """`peak` bounds `a`, for each key head."""
        layer, dtype = self.scores.layer, self.scores.dtype
        if peak is not None and self.is_narrow and layer.compute_dtype == FLOAT16:
            product, unit = self._product(axes, a * (_FLOAT16_PEAK / peak), b), peak / _FLOAT16_PEAK
            return product * (unit[..., 0] if np.ndim(unit) > product.ndim else unit)
        precision = layer.precision if self.is_narrow or layer.compute_dtype == dtype else "highest"
        return jnp.einsum(axes, a.astype(b.dtype), b, precision=precision, preferred_element_type=dtype)

    def seen(self, tile: Arrays) -> Array | None:
        """None stands for all."""
        (lower, upper), ahead = self.scores.band, tile["keys"] - tile["queries"]
        tests = [ahead >= lower] if lower is not None else []
        tests += [ahead <= upper] if upper is not None else []
        tests += [tile["mask"]] if "mask" in tile else []
        tests += [tile["keys"] < tile["key_lengths"]] if "key_lengths" in tile else []
        tests += [is_live(tile)] if "query_lengths" in tile else []
        tests += [tile["query_segments"] == tile["key_segments"]] if "key_segments" in tile else []
        return functools.reduce(operator.and_, tests) if tests else None

    def _scores(self, tile: Arrays) -> tuple[Array, Array | float]:
        """And the slope of the cap. Where `is_new` is false, another tile has counted them."""
        scores = self.scores
        slope: Array | float = 1.0
        z = self._product(_SCORES, self._factor(tile["query"]), self._factor(tile["key"])) * scores.scale
        if scores.cap is not None:
            tanh = jnp.tanh(z / scores.cap)
            z, slope = scores.cap * tanh, 1 - tanh * tanh
        if "bias" in tile:
            z = z + tile["bias"].astype(z.dtype)
        if (seen := self.seen(tile)) is not None:
            z = jnp.where(seen, z, scores.fill)
        return jnp.where(tile["is_new"], z, -math.inf) if "is_new" in tile else z, slope

    def _dropped(self, tile: Arrays, array: Array) -> Array:
        """Not yet scaled."""
        if "dropout_rows" in tile:
            rows, columns = tile["dropout_rows"] + tile["queries"].astype("u4"), tile["keys"].astype("u4")
            bits = random_bits((tile["first_word"], tile["second_word"]), rows, columns)
            return jnp.where(bits >= np.uint32(self.scores.dropout_threshold), array, 0)
        return jnp.where(tile["keep"], array, 0) if "keep" in tile else array

    def sums(self, tile: Arrays, floor: Array | None = None) -> Arrays:
        """Each row's `largest` score, and its sums of exp(score - largest): `total`, and of values, `out`."""
        z, _ = self._scores(tile)
        # It is finite, so that scores of -inf have no weight.
        largest = jnp.maximum(
            lax.stop_gradient(z).max(-1, keepdims=True), jnp.finfo(z.dtype).min if floor is None else floor
        )
        weights = jnp.exp(z - largest)
        out = self._product(_MIX, self._dropped(tile, weights), self._factor(tile["value"]), 1.0)
        return {"largest": largest, "total": weights.sum(-1, keepdims=True), "out": out}

    def finished(self, tile: Arrays, sums: Arrays) -> Arrays:
        largest, total, out = sums["largest"], sums["total"], sums["out"]
        if "query_lengths" in tile:
            live = is_live(tile)
            largest, out = jnp.where(live, largest, self.scores.fill), jnp.where(live, out, 0)
            total = jnp.where(live, total, tile["keys"].shape[-1])
        log_sum = jnp.log(total)
        out = out / (jnp.where(total == 0, 1, total) if "keep" in tile else total) * self.scores.keep_scale
        return {"out": out, "lse": largest + log_sum, "largest": largest, "log_sum": log_sum}

    def dout(self, tile: Arrays) -> Array:
        dout = self._factor(tile["dout"]) if self.is_narrow else tile["dout"].astype(self.scores.dtype)
        return jnp.where(is_live(tile), dout, 0) if "query_lengths" in tile else dout

    def along(self, dout: Array, out: Array) -> Array:
        """Each row's dout . out, which is the mean of its weights' gradients."""
        return (dout.astype(self.scores.dtype) * out.astype(self.scores.dtype)).sum(-1, keepdims=True)

    def gradients(self, tile: Arrays, results: Collection[str]) -> Arrays:
        """A tile that hasn't whole rows needs `along`."""
        (z, slope), dout, scores = self._scores(tile), self.dout(tile), self.scores
        weights = jnp.exp(z - tile["lse"] if "lse" in tile else z - tile["largest"] - tile["log_sum"])
        dweights = self._dropped(tile, self._product(_SCORES, dout, self._factor(tile["value"])))
        dweights *= scores.keep_scale
        along = tile.get("along")
        if along is None:
            along = (weights * dweights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
        dz = weights * (dweights - along)
        if (seen := self.seen(tile)) is not None:
            dz = jnp.where(seen, dz, 0)
        found = {"dbias": summed_to(dz, tile["bias"].shape)} if "dbias" in results else {}
        dz = dz * slope
        peak = jnp.maximum(jnp.abs(dz).max((-3, -2, -1), keepdims=True, initial=0), 2.0**-100)
        if "dquery" in results:
            found["dquery"] = self._product(_MIX, dz, self._factor(tile["key"]), peak) * scores.scale
        if "dkey" in results:
            found["dkey"] = self._product(_BY_KEY, dz, self._factor(tile["query"]), peak) * scores.scale
        if "dvalue" in results:
            kept = self._dropped(tile, weights)
            found["dvalue"] = self._product(_BY_KEY, kept, dout, 1.0) * scores.keep_scale
        return found


def is_live(tile: Arrays) -> Array:
    return tile["queries"] < tile["query_lengths"]
