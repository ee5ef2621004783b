"""The XLA kernels for a GPU or TPU. They hold a strip of whole rows of the scores at a time.

Every loop has a fixed length, since the host would otherwise wait on each turn.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import zeros_for
from jaxops.ops.attention.blocks import Side
from jaxops.ops.attention.formulas import leaks_undone
from jaxops.ops.attention.layout import key_axis, query_axis
from jaxops.ops.attention.scores import Band
from jaxops.ops.attention.whole_rows import RowFormulas

_STRIP_SCORES = 1 << 26
_FEWEST_ROWS = 256  # With fewer, adding to the keys' gradients would take much of the time.
_MOST_LOOPS = 4  # Each takes only the keys that its strips can see.
# Rounded scores are kept for the backward, as plain code keeps them, since strips take half as long again.
# The exceptions are more than this many for each head if strips can skip keys, or more than fit on a device.
_KEPT_FOR_A_HEAD, _KEPT_IN_ALL = 1 << 20, 1 << 32


def _between(arrays: Arrays, keys: range) -> Arrays:
    return {
        name: x
        if (axis := key_axis(name, x)) is None
        else lax.slice_in_dim(x, keys.start, keys.stop, 1, axis)
        for name, x in arrays.items()
    }


@dataclasses.dataclass(frozen=True)
class Strips:
    formulas: RowFormulas
    queries: Side | None  # None if there is only one.
    keeps_scores: bool = False
    skips_keys: bool = False

    @classmethod
    def of(cls, formulas: RowFormulas, arrays: Arrays, shards: int, starts_at_zero: bool) -> "Strips":
        """A shard of the queries starts at a position that is traced."""
        (*heads, queries, _), keys = arrays["query"].shape, arrays["key"].shape[-2]
        if not (isinstance(queries, int) and isinstance(keys, int)):
            return cls(formulas, None)
        scores = formulas.scores
        is_hidden = not scores.may_be_faint or scores.fill == -math.inf
        skips_keys = starts_at_zero and is_hidden and scores.band != Band() and keys > 1
        count = max(math.prod(size for size in heads if isinstance(size, int)) // shards, 1)
        most = min(_KEPT_FOR_A_HEAD if skips_keys else math.inf, _KEPT_IN_ALL / count)
        if formulas.rounds_products and queries * keys <= most:
            return cls(formulas, None, keeps_scores=True)
        rows = max(_STRIP_SCORES // (count * keys), _FEWEST_ROWS)
        return cls(
            formulas, Side.of(queries, rows, query_axis) if queries > rows else None, False, skips_keys
        )

    def _loops(self, side: Side, keys: int) -> Iterator[tuple[range, range]]:
        """Each one's strips and keys. An axis of one key would pass for a broadcast."""
        lower, upper = self.formulas.scores.band if self.skips_keys else Band()
        loops = min(side.blocks, _MOST_LOOPS) if self.skips_keys else 1
        for first, end in itertools.pairwise(side.blocks * each // loops for each in range(loops + 1)):
            top, bottom = (
                min(first * side.block, side.length - side.block),
                min(end * side.block, side.length),
            )
            start = 0 if lower is None else int(np.clip(top + lower, 0, keys - 2))
            stop = keys if upper is None else int(np.clip(bottom + upper, start + 2, keys))
            yield range(first, end), range(start, stop)

    def _over_strips(
        self, side: Side, arrays: Arrays, wholes: Arrays, step: Callable[[Arrays, Array, Arrays], Arrays]
    ) -> Arrays:
        for strips, keys in self._loops(side, arrays["key"].shape[-2]):
            turn = functools.partial(step, _between(arrays, keys))
            parts = lax.fori_loop(np.int32(strips.start), np.int32(strips.stop), turn, _between(wholes, keys))
            wholes = {
                name: parts[name]
                if (axis := key_axis(name, whole)) is None
                else lax.dynamic_update_slice_in_dim(whole, parts[name], keys.start, axis % whole.ndim)
                for name, whole in wholes.items()
            }
        return wholes

    def forward(self, arrays: Arrays, dtypes: Mapping[str, np.dtype], out_dtype: np.dtype) -> Arrays:
        formulas, side = self.formulas, self.queries

        def attend(strip: Arrays) -> Arrays:
            found = formulas.finished(strip, formulas.sums_of_rows(strip), out_dtype)
            found |= {"out": formulas.kept_output(strip)} if self.keeps_scores else {}
            return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}

        if side is None:
            return attend(arrays)

        def add_strip(part: Arrays, index: Array, wholes: Arrays) -> Arrays:
            return side.pasted(wholes, attend(side.cut(part, index)), index)

        return self._over_strips(side, arrays, zeros_for(attend, arrays), add_strip)

    def backward(self, arrays: Arrays, results: Collection[str]) -> Arrays:
        formulas, side = self.formulas, self.queries
        if self.keeps_scores:
            return formulas.kept_gradients(arrays, results)
        # Otherwise XLA would keep the forward's scores, to save computing them again.
        arrays = arrays | lax.optimization_barrier({name: arrays[name] for name in ("query", "dout")})
        if not formulas.rounds_products:
            arrays |= formulas.pivot_key(arrays)

        def gradients(strip: Arrays) -> Arrays:
            found = leaks_undone(strip, formulas.gradients(strip, results))
            return {name: found[name] for name in results}

        if side is None:
            return gradients(arrays)

        def add_strip(part: Arrays, index: Array, wholes: Arrays) -> Arrays:
            found = gradients(side.leaving_out_repeats(side.cut(part, index), index, -2))
            return side.pasted(wholes, jax.tree.map(lax.add, side.cut(wholes, index), found), index)

        return self._over_strips(side, arrays, zeros_for(gradients, arrays), add_strip)
