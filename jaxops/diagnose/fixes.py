"""Chooses a loss scale, and the sites that must be float32 because no scale suits them."""

import math
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np

from jaxops.base.dtypes import FLOAT16
from jaxops.diagnose.errors import Errors
from jaxops.diagnose.ranges import LEAST_TROUBLE
from jaxops.diagnose.records import OFF, ON
from jaxops.diagnose.sites import SourceSite
from jaxops.diagnose.trials import Trials, limits_of_harm

# The next batch's gradients may be larger.
_HEADROOM = 8
_LARGEST_EXPONENT = 64
# Sorting out takes up to two runs for each.
_MOST_TO_SORT_OUT = 16
# Stricter than the limits for a finding: a fix should leave no trace of the fault.
FIXED = {"total": 0.002, "part": 0.02}


class Scales:
    """For each site of the backward, the exponents of the loss scales that suit it."""

    def __init__(self, trials: Trials, grows: Sequence[bool] | np.ndarray | None = None) -> None:
        records, info = trials.exact_records, jnp.finfo(FLOAT16)
        self.lowest: dict[SourceSite, float] = {}
        self.highest: dict[SourceSite, float] = {}
        for place, each in enumerate(trials.roundings):
            is_scaled = trials.is_backward(each) and (grows is None or grows[place])
            if each.dtype == FLOAT16 and is_scaled and records.typical[place] > 0:
                low = math.log2(float(info.tiny) / -float(records.faintest[place]))
                high = math.floor(math.log2(float(info.max) / _HEADROOM / float(records.peak[place])))
                self.lowest[each.site] = max(low, self.lowest.get(each.site, low))
                self.highest[each.site] = min(high, self.highest.get(each.site, high))

    def largest(self, kept: Collection[SourceSite]) -> float:
        exponent = min((high for site, high in self.highest.items() if site not in kept), default=0)
        return 2.0 ** max(-_LARGEST_EXPONENT, min(exponent, _LARGEST_EXPONENT))

    def misfits(self) -> list[SourceSite]:
        """Those that the most suitable scale doesn't suit. The least likely to matter are last."""

        def at(exponent: float) -> list[SourceSite]:
            above = [site for site, high in self.highest.items() if high < exponent]
            below = [site for site, low in self.lowest.items() if low > exponent and site not in above]
            return above + sorted(below, key=lambda site: -self.lowest[site])

        # Of two that are as good, the one nearer to the usual scales.
        exponents = sorted(set(self.highest.values()), key=lambda exponent: abs(exponent - 16))
        return min(map(at, exponents), key=len, default=[])


def _fewest(
    base: list[SourceSite], extra: list[SourceSite], is_enough: Callable[[list[SourceSite]], bool]
) -> list[SourceSite]:
    """The extra ones that the base needs, given that it needs some and that all are enough."""
    if len(extra) <= 1:
        return extra
    first, second = extra[: len(extra) // 2], extra[len(extra) // 2 :]
    second = [] if is_enough(base + first) else _fewest(base + first, second, is_enough)
    first = [] if second and is_enough(base + second) else _fewest(base + second, first, is_enough)
    return first + second


def wider_fix(
    trials: Trials, needed: list[SourceSite], floor: Errors, tolerance: float
) -> tuple[list[SourceSite], float]:
    """For when the largest scale and the `needed` sites aren't enough. At worst it gives every site."""
    scales = Scales(trials, trials.repeat_in_float32())

    def errors_with(sites: Collection[SourceSite]) -> Errors:
        kept = set(sites)
        return trials.run("trying a fix", lambda each: OFF if each.site in kept else ON, scales.largest(kept))

    troubled = zip(trials.roundings, trials.exact_records.trouble >= LEAST_TROUBLE, strict=True)
    forward = [each.site for each, is_troubled in troubled if is_troubled and not trials.is_backward(each)]
    suspects = [site for site in dict.fromkeys([*scales.misfits(), *forward]) if site not in needed]
    harmless = limits_of_harm(tolerance)
    others = [site for site in trials.every_site if site not in needed]
    kept = trials.every_site
    for extra, limits in (
        ([], FIXED),
        (suspects, FIXED),
        ([], harmless),
        (suspects, harmless),
        (others, harmless),
    ):

        def is_enough(sites: list[SourceSite], limits: dict[str, float] = limits) -> bool:
            return not trials.excess(errors_with(sites), floor, limits)

        if is_enough(needed + extra):
            kept = needed + (_fewest(needed, extra, is_enough) if len(extra) <= _MOST_TO_SORT_OUT else extra)
            break
    return kept, scales.largest(set(kept))
