"""The XLA kernels for a CPU. They hold one tile of the scores at a time, for all examples and heads."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import varying_along, varying_axes, zeros_for
from jaxops.ops.attention.blocks import Side
from jaxops.ops.attention.formulas import Formulas, is_live, leaks_undone
from jaxops.ops.attention.layout import key_axis, query_axis
from jaxops.ops.attention.pivot import NO_PIVOT
from jaxops.ops.attention.scores import EXPONENT_RANGE, FAINT_SCORE, HIDING_BIAS, Masking

_TILE_SCORES, _LEAST_SIDE, _MOST_SIDE = 1 << 19, 128, 512


@dataclasses.dataclass(frozen=True)
class Tiling:
    formulas: Formulas
    queries: Side
    keys: Side
    # If XLA has sharded the arrays, a look at the masks to see what to skip would be communication.
    is_sharded: bool

    @classmethod
    def of(cls, formulas: Formulas, arrays: Arrays, shards: int) -> "Tiling | None":
        """None if the scores are best taken whole."""
        (*heads, queries, _), keys = arrays["query"].shape, arrays["key"].shape[-2]
        if not (isinstance(queries, int) and isinstance(keys, int)):
            return None
        count = max(math.prod(size for size in heads if isinstance(size, int)) // shards, 1)
        side = min(max(2 ** round(math.log2(_TILE_SCORES / count) / 2), _LEAST_SIDE), _MOST_SIDE)
        if queries * keys <= side**2:
            return None
        rows = Side.of(queries, max(side, side**2 // keys), query_axis)
        return cls(formulas, rows, Side.of(keys, max(side, side**2 // queries), key_axis), shards > 1)

    def _seen_blocks(self, strip: Arrays) -> Array:
        """For each block of keys, whether any query of the strip sees into it."""
        is_blind = self.is_sharded and self.formulas.scores.may_be_faint
        masks = {name: strip[name] for name in ("queries", "keys")} if self.is_sharded else strip
        seen = self.formulas.seen(masks)
        if "bias" in masks:
            seen = ~(masks["bias"].astype(np.float32) <= HIDING_BIAS) & (True if seen is None else seen)
        if seen is None or is_blind or not self.formulas.scores.may_skip:
            return jnp.ones(self.keys.blocks, bool)
        by_key = jnp.broadcast_to(seen.any(range(seen.ndim - 1)), (self.keys.length,))
        return jnp.pad(by_key, (0, -self.keys.length % self.keys.block)).reshape(-1, self.keys.block).any(1)

    def _is_faint(self, strip: Arrays, largest: Array) -> Array | bool:
        """Whether a masked key might have weight in some row."""
        if self.is_sharded or not self.formulas.scores.may_be_faint:
            return False
        exponent_range = EXPONENT_RANGE if largest.dtype == np.float32 else 9 * EXPONENT_RANGE
        faint = largest - self.formulas.scores.fill < exponent_range
        faint |= (largest < FAINT_SCORE) & ("bias" in strip or self.formulas.scores.masking is Masking.ADDS)
        return (faint & (is_live(strip) if "query_lengths" in strip else True)).any()

    def _over_keys(
        self, strip: Arrays, start: Arrays, step: Callable[[Arrays, Arrays, Array], Arrays]
    ) -> Arrays:
        """The blocks that are seen go first. The others follow only if the `largest` scores are faint."""
        seen = self._seen_blocks(strip)
        order, count = jnp.argsort(~seen, stable=True).astype(np.int32), seen.sum(dtype=np.int32)

        def goes_on(loop: tuple[Array, Arrays]) -> Any:
            done, state = loop
            is_faint = self._is_faint(strip, (strip | state)["largest"])
            return (done < count) | (done < self.keys.blocks) & is_faint

        def advance(loop: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
            done, state = loop
            index = order[done]
            tile = self.keys.leaving_out_repeats(self.keys.cut(strip, index), index, -1)
            return done + 1, step(state, tile, index)

        first = varying_along(jnp.int32(0), varying_axes(*strip.values()))
        return lax.while_loop(goes_on, advance, (first, start))[1]

    def _over_queries(self, step: Callable[[Array, Arrays], Arrays], start: Arrays) -> Arrays:
        return lax.fori_loop(np.int32(0), np.int32(self.queries.blocks), step, start)

    def _attend(self, strip: Arrays, out_dtype: np.dtype) -> Arrays:
        formulas = self.formulas

        def add_tile(before: Arrays, tile: Arrays, _: Array) -> Arrays:
            return formulas.merged(before, formulas.sums(tile, before["largest"]))

        start = zeros_for(formulas.sums, strip)
        start["largest"] += jnp.finfo(formulas.scores.dtype).min
        start["pivot"] += NO_PIVOT
        return formulas.finished(strip, self._over_keys(strip, start, add_tile), out_dtype)

    def forward(self, arrays: Arrays, dtypes: Mapping[str, np.dtype], out_dtype: np.dtype) -> Arrays:
        def as_results(found: Arrays) -> Arrays:
            return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}

        def add_strip(index: Array, wholes: Arrays) -> Arrays:
            found = self._attend(self.queries.cut(arrays, index), out_dtype)
            return self.queries.pasted(wholes, as_results(found), index)

        def whole(tile: Arrays) -> Arrays:
            return as_results(self.formulas.finished(tile, self.formulas.sums(tile), out_dtype))

        return self._over_queries(add_strip, zeros_for(whole, arrays))

    def backward(self, arrays: Arrays, results: Collection[str]) -> Arrays:
        formulas = self.formulas

        def add_tile(sums: Arrays, tile: Arrays, index: Array) -> Arrays:
            parts = jax.tree.map(jnp.add, self.keys.cut(sums, index), formulas.gradients(tile, results))
            return self.keys.pasted(sums, parts, index)

        def add_strip(index: Array, wholes: Arrays) -> Arrays:
            strip = self.queries.cut(arrays, index)
            strip |= formulas.from_output(strip) | formulas.pivot_key(strip)
            strip = self.queries.leaving_out_repeats(strip, index, -2)
            # A row that the strip before has finished keeps its gradient, since its leak starts from 0.
            start = zeros_for(lambda tile: formulas.gradients(tile, results), strip) | self.queries.cut(
                wholes, index
            )
            return self.queries.pasted(
                wholes, leaks_undone(strip, self._over_keys(strip, start, add_tile)), index
            )

        return self._over_queries(
            add_strip, zeros_for(lambda tile: formulas.gradients(tile, results), arrays)
        )
