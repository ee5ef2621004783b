"""Runs the batch with a choice of roundings, and compares each run with the one that has none."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.amp.regions import call_sites_in
from jaxops.base.dtypes import FLOAT16
from jaxops.diagnose.errors import Errors
from jaxops.diagnose.layers import Rounding
from jaxops.diagnose.pieces import EVERY_STEP, Pieces
from jaxops.diagnose.progress import Progress
from jaxops.diagnose.records import OFF, ON, UNBOUNDED, Records
from jaxops.diagnose.sites import Sites, SourceSite
from jaxops.diagnose.subject import PureFunction, Transform
from jaxops.diagnose.switched import Switched

# One part's gradient is harmed from here. Healthy ones stay under a tenth, even where little reaches them.
PART_LIMIT = 0.25
# A scale with every bit in use, so that float32 rounds differently.
_ODD_SCALE = math.pi
_NOISE_LIMIT = 0.02


def limits_of_harm(tolerance: float) -> dict[str, float]:
    """For `Trials.excess`."""
    return {"total": tolerance, "part": max(PART_LIMIT, tolerance)}


class Trials:
    def __init__(self, subject: PureFunction, autocast: Transform, progress: Progress) -> None:
        self.subject, self.progress = subject, progress
        self.sites = Sites(call_sites_in(subject.forward()))
        self.jaxpr = subject.gradient(autocast)
        self.program = program = Switched(self.jaxpr, self.sites, subject.trained)
        self.roundings = program.roundings
        self.every_site = list(dict.fromkeys(each.site for each in self.roundings))
        self.has_float16 = any(each.dtype == FLOAT16 for each in self.roundings)
        # A checkpoint's second forward runs within the backward, but doesn't depend on the loss scale.
        self._cotangents = program.graph.reached(program.inputs[:1])
        self._pieces, self._done = Pieces(program), dict[Any, Errors]()
        self._grows: np.ndarray | None = None
        progress("in float32")
        self.exact, self.exact_records = self._pieces.run(self._inputs(1))
        stacked = {program.origins.get(value) for value in program.scanned}
        self._by_row = [place in stacked and subject.arrays[place].ndim > 1 for place in subject.trained]
        rows = [len(x) if by_row else 1 for x, by_row in zip(self.exact[1:], self._by_row, strict=True)]
        self._sizes = np.repeat([x.size / count for x, count in zip(self.exact[1:], rows, strict=True)], rows)
        # Whether float32 gets each part's gradient right. That of a bias before a batch norm is all noise.
        self.is_sound = np.ones(len(self._sizes), bool)
        self.is_sound_parameter = np.ones(len(rows), bool)

    def _inputs(self, scale: float) -> list[Any]:
        return [np.float32(scale), *self.subject.arrays]

    @functools.cached_property
    def is_finite_in_float32(self) -> bool:
        return all(jnp.isfinite(x).all() for x in self.exact)

    def is_backward(self, rounding: Rounding) -> bool:
        return rounding.result in self._cotangents

    def errors_of(self, pieces: Pieces, scale: float, **options: Any) -> tuple[Errors, Records]:
        results, records = pieces.run(self._inputs(scale), **options)
        return Errors.of(results, scale, self.exact, self._by_row), records

    def run(
        self,
        purpose: str,
        switch: Callable[[Rounding], int],
        scale: float = 1,
        window: tuple[int, int] = EVERY_STEP,
        lanes: int = 1,
    ) -> Errors:
        # bfloat16 has float32's range anyway.
        switches = [min(switch(each), ON if each.dtype == FLOAT16 else UNBOUNDED) for each in self.roundings]
        key = (bytes(switches), scale, window, lanes)
        if key not in self._done:
            self.progress(purpose)
            self._done[key] = self.errors_of(
                self._pieces, scale, switches=switches, window=window, lanes=lanes
            )[0]
        return self._done[key]

    def unbounded(self, kept: Collection[SourceSite], scale: float) -> Errors:
        """With the `kept` sites in float32, and with nothing out of range. No loss scale can do better."""
        return self.run(
            "with 16 bits of any range", lambda each: OFF if each.site in kept else UNBOUNDED, scale
        )

    def records_at(self, scale: float) -> Records:
        if scale == 1:
            return self.exact_records
        self.progress("in float32, with the loss scale")
        return self._pieces.run(self._inputs(scale))[1]

    def repeat_in_float32(self) -> np.ndarray:
        """Finds the gradients that are noise. Returns whether each rounded value grows with the scale."""
        if self._grows is None:
            self.progress("in float32 again")
            errors, records = self.errors_of(self._pieces, _ODD_SCALE)
            self.is_sound = errors.parts < _NOISE_LIMIT
            self.is_sound_parameter = errors.parameters < _NOISE_LIMIT
            self._grows = records.peak > 2 * self.exact_records.peak
        return self._grows

    def size_of(self, errors: Errors) -> float:
        """The total error or, if larger, the typical element's: Adam follows a small gradient as far."""
        squares = np.where(self.is_sound, np.minimum(errors.parts, 1) ** 2, 0)
        return max(errors.total, math.sqrt(np.average(squares, weights=self._sizes)))

    def excess(self, errors: Errors, floor: Errors, limits: Mapping[str, float]) -> float:
        """The largest error, in all or in one part, that is over its limit and far over the floor's. Or 0."""
        is_over = self.is_sound & (errors.parts > np.maximum(limits["part"], 3 * floor.parts))
        total = errors.total if errors.total > max(limits["total"], 3 * floor.total) else 0
        return float(errors.parts[is_over].max(initial=total))
