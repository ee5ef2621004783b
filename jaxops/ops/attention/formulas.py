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
from jaxops.base.dtypes import FLOAT16, rounded_in_float32
from jaxops.ops.attention.layout import summed_to
from jaxops.ops.attention.pivot import NO_PIVOT, along_dout, rows_at, with_remainder, without_leak
from jaxops.ops.attention.scores import Masking, Scores
from jaxops.ops.dropout.mask import random_bits
from jaxops.ops.linear.xla import rounded_to

_SCORES, MIX, BY_KEY = "...gtd,...sd->...gts", "...gts,...sd->...gtd", "...gts,...gtd->...sd"
# What the largest factor is scaled to before float16 rounds it, so that small ones stay normal numbers.
_FLOAT16_PEAK = 2.0**14


@dataclasses.dataclass(frozen=True)
class Formulas:
    scores: Scores
    # Whether the products take 16-bit operands, as matrix units need. If not, the weights are never rounded.
    is_narrow: bool = False

    @property
    def rounds_products(self) -> bool:
        """Whether the scores and the weights' gradient are stored in 16 bits, as they would be unfused."""
        return self.is_narrow and self.scores.layer.may_round

    def _factor(self, array: Array) -> Array:
        dtype = self.scores.layer.compute_dtype
        return array.astype(dtype) if self.is_narrow else rounded_to(array, dtype)

    def _as_multiplied(self, array: Array, peak: Any) -> Array:
        """The values that `_product` takes for these."""
        dtype = self.scores.layer.compute_dtype
        if not self.is_narrow:
            return array
        unit = peak / _FLOAT16_PEAK if dtype == FLOAT16 else 1
        return rounded_in_float32(array / unit, dtype) * unit

    def _product(self, axes: str, a: Array, b: Array, peak: Any = None) -> Array:
        """`peak` bounds `a`, for each key head."""
        layer, dtype = self.scores.layer, self.scores.dtype
        if peak is not None and self.is_narrow and layer.compute_dtype == FLOAT16:
            product, unit = self._product(axes, a * (_FLOAT16_PEAK / peak), b), peak / _FLOAT16_PEAK
            return product * (unit[..., 0] if np.ndim(unit) > product.ndim else unit)
        precision = layer.precision if self.is_narrow or layer.compute_dtype == dtype else "highest"
        stored = layer.compute_dtype if self.rounds_products else dtype
        product = jnp.einsum(axes, a.astype(b.dtype), b, precision=precision, preferred_element_type=stored)
        return product.astype(dtype)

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

    def _products(self, tile: Arrays) -> Array:
        return self._product(_SCORES, self._factor(tile["query"]), self._factor(tile["key"]))

    def _scores(self, tile: Arrays) -> tuple[Array, Array | float]:
        """And the slope of the cap. Where `is_new` is false, another tile has counted them."""
        scores = self.scores
        products = tile["products"] if "products" in tile else self._products(tile)
        z, slope = capped(products.astype(scores.dtype) * scores.scale, scores.cap)
        z = self.masked(tile, z)
        return jnp.where(tile["is_new"], z, -math.inf) if "is_new" in tile else z, slope

    def masked(self, tile: Arrays, z: Array) -> Array:
        """With the bias too."""
        scores, seen = self.scores, self.seen(tile)
        if seen is not None and scores.masking is Masking.KEEPS_BIAS:
            z = jnp.where(seen, z, scores.fill)
        if "bias" in tile:
            z = z + tile["bias"].astype(z.dtype)
        if seen is not None and scores.masking is not Masking.KEEPS_BIAS:
            z = jnp.where(seen, z, z + scores.fill if scores.masking is Masking.ADDS else scores.fill)
        return z

    def _dropped(self, tile: Arrays, array: Array) -> Array:
        """Not yet scaled."""
        if "dropout_rows" in tile:
            rows, columns = tile["dropout_rows"] + tile["queries"].astype("u4"), tile["keys"].astype("u4")
            bits = random_bits((tile["first_word"], tile["second_word"]), rows, columns)
            return jnp.where(bits >= np.uint32(self.scores.dropout_threshold), array, 0)
        return jnp.where(tile["keep"], array, 0) if "keep" in tile else array

    def sums(self, tile: Arrays, floor: Any = None) -> Arrays:
        """Each row's `largest` score, and its sums of exp(score - largest): `total`, and of values, `out`.

        They leave out the `pivot`, if a score exceeds the `floor`. It has the weight `own` and the `value`.
        """
        z, _ = self._scores(tile)
        # It is finite, so that scores of -inf have no weight.
        floor = jnp.finfo(z.dtype).min if floor is None else floor
        largest = jnp.maximum(lax.stop_gradient(z).max(-1, keepdims=True), floor)
        columns = lax.broadcasted_iota(np.int32, z.shape, z.ndim - 1)
        column = jnp.where(z == largest, columns, NO_PIVOT).max(-1, keepdims=True)
        has_pivot = (column >= 0) & (largest > floor) & (largest != self.scores.fill)
        column = jnp.where(has_pivot, column, NO_PIVOT)
        pivot = jnp.where(has_pivot, column + tile["keys"][..., :1], NO_PIVOT)

        def at_pivot(array: Array) -> Array:
            return jnp.take_along_axis(array, column, -1, mode="clip")

        value = rows_at(column, self._factor(tile["value"])).astype(z.dtype)
        of_pivot = {"keys": pivot} | ({"keep": at_pivot(tile["keep"])} if "keep" in tile else {})
        # With the total taken from the same rounded weights, the output is a true mean of the values.
        weights = self._as_multiplied(jnp.where(columns == column, 0, jnp.exp(z - largest)), 1.0)
        return {
            "largest": largest,
            "total": weights.sum(-1, keepdims=True),
            "out": self._product(MIX, self._dropped(tile, weights), self._factor(tile["value"]), 1.0),
            "pivot": pivot,
            "own": jnp.exp(jnp.where(has_pivot, at_pivot(z) - largest, -math.inf)),
            "value": self._dropped(tile | of_pivot, value),
        }

    def merged(self, before: Arrays, later: Arrays) -> Arrays:
        """The `sums` of two tiles, of which the second had the first's `largest` as its floor."""
        decay, is_ousted = jnp.exp(before["largest"] - later["largest"]), later["pivot"] >= 0
        before = before | {name: before[name] * decay for name in ("total", "out", "own")}
        ousted = jnp.where(is_ousted, before["own"], 0)
        return {
            name: jnp.where(is_ousted, later[name], before[name]) for name in ("pivot", "own", "value")
        } | {
            "largest": later["largest"],
            "total": later["total"] + before["total"] + ousted,
            "out": later["out"] + before["out"] + ousted * before["value"],
        }

    def finished(self, tile: Arrays, sums: Arrays, out_dtype: np.dtype) -> Arrays:
        if "query_lengths" in tile:
            dead: dict[str, Any] = {
                "largest": self.scores.fill,
                "total": tile["keys"].shape[-1],
                "pivot": NO_PIVOT,
            }
            sums = {name: jnp.where(is_live(tile), each, dead.get(name, 0)) for name, each in sums.items()}
        largest, total, value = sums["largest"], sums["total"] + sums["own"], sums["value"]
        keep_scale = self.scores.keep_scale
        divisor = jnp.where(total == 0, 1, total) if "keep" in tile else total
        out = (sums["out"] + sums["own"] * value) / divisor * keep_scale
        beyond_value = (sums["out"] - sums["total"] * value) / divisor * keep_scale
        statistics = {
            "lse": largest + jnp.log(total),
            "largest": largest,
            "log_sum": jnp.log(divisor),
            "pivot": sums["pivot"],
        }
        return with_remainder(out, value * keep_scale, beyond_value, out_dtype) | statistics

    def dout(self, tile: Arrays) -> Array:
        dout = self._factor(tile["dout"]) if self.is_narrow else tile["dout"].astype(self.scores.dtype)
        return jnp.where(is_live(tile), dout, 0) if "query_lengths" in tile else dout

    def from_output(self, strip: Arrays) -> Arrays:
        """What a tile that hasn't whole rows needs to know of them."""
        dtype = self.scores.dtype
        value = rows_at(strip["pivot"], self._factor(strip["value"])).astype(dtype) * self.scores.keep_scale
        remainder = strip["remainder"].astype(dtype) * strip["unit"]
        return along_dout(self.dout(strip).astype(dtype), strip["out"].astype(dtype), remainder, value)

    def pivot_key(self, strip: Arrays) -> Arrays:
        """With this, the gradients of a tile include the `leak` and `squares` of each row."""
        return {"pivot_key": rows_at(strip["pivot"], self._factor(strip["key"])).astype(self.scores.dtype)}

    def _less_their_mean(self, tile: Arrays, weights: Array, dweights: Array) -> Array:
        if "along" in tile:
            is_pivot = self._dropped(tile, tile["keys"] == tile["pivot"])
            return jnp.where(is_pivot, tile["excess"], dweights - tile["along"])
        total = jnp.maximum(weights.sum(-1, keepdims=True), jnp.finfo(weights.dtype).tiny)
        # The second time takes away what float32 couldn't hold of the mean.
        for _ in range(1 if self.rounds_products else 2):
            dweights -= (weights * dweights).sum(-1, keepdims=True) / total
        return dweights

    def _leak(self, tile: Arrays, dscores: Array, dproducts: Array, multiplied: Array) -> Arrays:
        key, scores = tile["pivot_key"], self.scores
        z = (self._factor(tile["query"]).astype(key.dtype) * key).sum(-1, keepdims=True) * scores.scale
        terms = {
            "leak": multiplied - dproducts + dscores * capped(z, scores.cap)[1],
            "squares": multiplied**2,
        }
        units = {"leak": scores.scale, "squares": scores.scale**2}
        return {name: term.sum(-1, keepdims=True) * units[name] for name, term in terms.items()}

    def gradients(self, tile: Arrays, results: Collection[str]) -> Arrays:
        z, slope = self._scores(tile)
        return self._gradients(tile, results, jnp.exp(z - tile["largest"] - tile["log_sum"]), slope)

    def _gradients(
        self, tile: Arrays, results: Collection[str], weights: Array, slope: Array | float
    ) -> Arrays:
        dout, scores = self.dout(tile), self.scores
        dweights = self._dropped(tile, self._product(_SCORES, dout, self._factor(tile["value"])))
        # A masked value may be large enough to overflow.
        dweights = jnp.where(weights == 0, 0, dweights * scores.keep_scale)
        dscores = weights * self._less_their_mean(tile, weights, dweights)
        seen = None if scores.masking is Masking.ADDS else self.seen(tile)
        dz = dscores if seen is None else jnp.where(seen, dscores, 0)
        dbias = dz if scores.masking is Masking.REPLACES else dscores
        found = {"dbias": summed_to(dbias, tile["bias"].shape)} if "dbias" in results else {}
        dproducts = dz * slope
        peak = jnp.maximum(jnp.abs(dproducts).max((-3, -2, -1), keepdims=True, initial=0), 2.0**-100)
        multiplied = self._as_multiplied(dproducts, peak)
        if "dquery" in results:
            found["dquery"] = self._product(MIX, multiplied, self._factor(tile["key"]), peak) * scores.scale
            found |= self._leak(tile, dscores, dproducts, multiplied) if "pivot_key" in tile else {}
        if "dkey" in results:
            found["dkey"] = (
                self._product(BY_KEY, multiplied, self._factor(tile["query"]), peak) * scores.scale
            )
        if "dvalue" in results:
            kept = self._dropped(tile, weights)
            found["dvalue"] = self._product(BY_KEY, kept, dout, 1.0) * scores.keep_scale
        return found


def leaks_undone(strip: Arrays, gradients: Arrays) -> Arrays:
    """For the gradients of whole rows."""
    if "leak" not in gradients:
        return gradients
    dquery = without_leak(gradients["dquery"], strip["pivot_key"], gradients["leak"], gradients["squares"])
    return gradients | {"dquery": dquery}


def capped(z: Array, cap: float | None) -> tuple[Array, Array | float]:
    """And the slope."""
    if cap is None:
        return z, 1.0
    tanh = jnp.tanh(z / cap)
    return cap * tanh, 1 - tanh * tanh


def is_live(tile: Arrays) -> Array:
    return tile["queries"] < tile["query_lengths"]
