"""Formulas that take fewer passes over memory, where both the forward and the backward have whole rows."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.ops.attention.formulas import BY_KEY, MIX, Formulas, is_live
from jaxops.ops.attention.pivot import NO_PIVOT


class RowFormulas(Formulas):
    def sums_of_rows(self, strip: Arrays) -> Arrays:
        """As `sums`, but the pivot stays in them."""
        z, _ = self._scores(strip)
        largest = jnp.maximum(z.max(-1, keepdims=True), jnp.finfo(z.dtype).min)
        pivot = lax.argmax(z, z.ndim - 1, np.int32)[..., None] + strip["keys"][..., :1]
        weights = self._as_multiplied(jnp.exp(z - largest), 1.0)
        out = self._product(MIX, self._dropped(strip, weights), self._factor(strip["value"]), 1.0)
        return {
            "largest": largest,
            "total": weights.sum(-1, keepdims=True),
            "out": out,
            "pivot": jnp.where(
                (largest > jnp.finfo(z.dtype).min) & (largest != self.scores.fill), pivot, NO_PIVOT
            ),
            "own": jnp.zeros_like(largest),
            "value": jnp.zeros_like(out),
        }

    def _softmax(self, strip: Arrays, z: Array) -> Array:
        exponentials = jnp.exp(z - jnp.maximum(z.max(-1, keepdims=True), jnp.finfo(z.dtype).min))
        total = exponentials.sum(-1, keepdims=True)
        return exponentials / (jnp.maximum(total, 0.5) if "keep" in strip else total)

    def _kept_weights(self, strip: Arrays) -> Array:
        return self._dropped(strip, self._softmax(strip, self._scores(strip)[0]) * self.scores.keep_scale)

    def kept_output(self, strip: Arrays) -> Array:
        out = self._product(MIX, self._kept_weights(strip), self._factor(strip["value"]))
        return jnp.where(is_live(strip), out, 0) if "query_lengths" in strip else out

    def kept_gradients(self, strip: Arrays, results: Collection[str]) -> Arrays:
        """XLA takes what is stored from the forward, which has the same steps."""
        scores, dropped = self.scores, self._kept_weights(strip)

        def stored(array: Array) -> Array:
            return lax.optimization_barrier(array.astype(scores.layer.compute_dtype)).astype(scores.dtype)

        slope: Array | float = 1.0
        if {"keep", "dropout_rows"}.isdisjoint(strip) and scores.keep_scale == 1 and scores.cap is None:
            weights = stored(dropped)
        else:
            z, slope = self._scores(strip | {"products": stored(self._products(strip))})
            weights = self._softmax(strip, z)
        found = self._gradients(strip, set(results) - {"dvalue"}, weights, slope)
        return found | {"dvalue": self._product(BY_KEY, dropped, self.dout(strip))}
