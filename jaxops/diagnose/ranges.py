"""Finds where values leave float16's range, and tries out whether that does any harm."""

import bisect
import dataclasses
import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp

from jaxops.base.dtypes import FLOAT16
from jaxops.diagnose.causes import Cause, in_order_of_time, steps_of
from jaxops.diagnose.records import MUCH_LOST, OFF, ON, TOO_LARGE, UNBOUNDED
from jaxops.diagnose.sites import SourceSite
from jaxops.diagnose.trials import Trials, limits_of_harm

# Losing a smaller share of a value is no worse than a few roundings.
LEAST_TROUBLE = 0.005
_MUCH_TROUBLE = 0.1
_MOST_CAUSES = 8
# From here an error is as bad as any other, and what comes first is the cause.
RUINOUS = 0.5
# After these, a forward value's size says nothing of what came before.
_RESCALING = ("cos", "erf", "exp", "log", "log1p", "logistic", "rsqrt", "sign", "sin", "sqrt", "tanh")


class _RangeSearch:
    def __init__(self, trials: Trials, kept: Collection[SourceSite], scale: float, tolerance: float) -> None:
        self.trials, self.kept, self.scale = trials, kept, scale
        self.floor, self.records = trials.unbounded(kept, scale), trials.records_at(scale)
        self.limits = limits_of_harm(tolerance)
        self.roundings = trials.roundings
        self.places = {each.result: place for place, each in enumerate(self.roundings)}

    def overflows(self, place: int) -> bool:
        return self.records.trouble[place] >= TOO_LARGE

    def suspects(self) -> list[list[int]]:
        """The roundings in trouble, earliest first. Those of one site, direction and kind go together."""
        groups: dict[tuple[SourceSite, bool, bool], list[int]] = {}
        for place in in_order_of_time([each.loops for each in self.roundings], self.records.step):
            each = self.roundings[place]
            if each.dtype == FLOAT16 and self.records.trouble[place] >= LEAST_TROUBLE:
                groups.setdefault(
                    (each.site, self.trials.is_backward(each), self.overflows(place)), []
                ).append(place)
        return list(groups.values())

    def harm(self, groups: Sequence[list[int]]) -> float:
        limited = {self.roundings[place] for group in groups for place in group}
        errors = self.trials.run(
            "looking for values out of range",
            lambda each: ON if each in limited else OFF if each.site in self.kept else UNBOUNDED,
            self.scale,
        )
        return self.trials.excess(errors, self.floor, self.limits)

    def culprit(self, groups: list[list[int]], is_first: bool) -> tuple[list[int], float] | None:
        """A group that does harm, and how much. A good guess saves the runs of a bisection."""
        strong = [group for group in groups if self.records.trouble[group].max() >= _MUCH_TROUBLE]
        for guess in (groups if is_first else strong)[:1]:
            if harm := self.harm([guess]):
                return guess, harm
        if not self.harm(groups):
            return None
        places = range(len(groups) - 1)
        last = bisect.bisect_left(places, True, key=lambda i: bool(self.harm(groups[: i + 1])))
        return groups[last], self.harm(groups[: last + 1])

    def followers(self, group: list[int]) -> set[int]:
        """The roundings that the same values reach, without having come back into range on the way."""
        graph, first = self.trials.program.graph, self.roundings[group[0]]
        is_backward = self.trials.is_backward(first)

        def passes(value: int) -> bool:
            if (place := self.places.get(value)) is None:
                return is_backward or graph.makers.get(value) not in _RESCALING
            return self.records.trouble[place] >= LEAST_TROUBLE and self.overflows(place) == self.overflows(
                group[0]
            )

        reached = graph.reached((self.roundings[place].result for place in group), passes)
        return {self.places[value] for value in reached if value in self.places}

    def cause(self, group: list[int], harm: float) -> Cause:
        trouble = self.records.trouble
        place = next(place for place in group if trouble[place] >= trouble[group].max() / 4)
        each, info = self.roundings[place], jnp.finfo(FLOAT16)
        is_backward = self.trials.is_backward(each)
        if is_backward:
            what = "the gradient that enters it" if each.is_operand else "a gradient that it computes"
        else:
            what = (
                "an operand" if each.is_operand else "a value in it" if each.layer.is_fused else "its result"
            )
        if self.overflows(place):
            kind, detail = (
                "overflow",
                f"reaches {self.records.peak[place]:.3g}, and float16 ends at {info.max:,.0f}",
            )
        else:
            share = "a quarter or more" if trouble[place] >= MUCH_LOST else f"{trouble[place]:.1%}"
            size = -self.records.faintest[place]
            kind, detail = "underflow", f"averages {size:.2g}, so float16 loses {share} of it"
        steps = steps_of(self.records.step[place], each.loops)
        return Cause(kind, is_backward, each.layer, harm, f"{what} {detail}", [each.site], steps)


def out_of_range(trials: Trials, kept: Collection[SourceSite], scale: float, tolerance: float) -> list[Cause]:
    """Earliest first. The `kept` sites round too coarsely, which would hide other harm."""
    search = _RangeSearch(trials, kept, scale, tolerance)
    # Those sites do harm anyway, so only an overflow there is news.
    groups = [
        g for g in search.suspects() if search.overflows(g[0]) or trials.roundings[g[0]].site not in kept
    ]
    order = {place: rank for rank, group in enumerate(groups) for place in group}
    found: dict[int, Cause] = {}  # By the first of its roundings.
    while groups and len(found) < _MOST_CAUSES and (culprit := search.culprit(groups, not found)):
        cause, followers = search.cause(*culprit), search.followers(culprit[0])
        cause.sites += (trials.roundings[place].site for place in sorted(followers))
        for later in followers & found.keys():  # A guess that was only a symptom.
            cause.sites += found.pop(later).sites
        found[culprit[0][0]] = cause
        groups = [rest for group in groups if (rest := [place for place in group if place not in followers])]
    causes: dict[SourceSite, Cause] = {}
    for cause in map(found.__getitem__, sorted(found, key=order.__getitem__)):
        # Of a line's faults the earliest stands for all, unless it is mild and another is fatal.
        earlier = causes.setdefault(cause.layer.site, cause)
        sites = list(dict.fromkeys([*earlier.sites, *cause.sites]))
        chosen = cause if cause.error == math.inf and earlier.error < RUINOUS else earlier
        causes[cause.layer.site] = dataclasses.replace(chosen, sites=sites)
    return list(causes.values())
