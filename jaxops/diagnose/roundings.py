"""Finds the lines whose rounding makes most of the gradients' error, by running with only some of them on."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxops.amp import lists
from jaxops.diagnose.causes import Cause, steps_of
from jaxops.diagnose.lanes import DECIDING_OPERANDS
from jaxops.diagnose.layers import Rounding
from jaxops.diagnose.pieces import EVERY_STEP
from jaxops.diagnose.records import OFF, UNBOUNDED
from jaxops.diagnose.sites import SourceSite
from jaxops.diagnose.trials import PART_LIMIT, Trials

Items = TypeVar("Items", bound=Sequence[Any])
_DECISIONS = (lists.COMPARISONS - {"is_finite"}) | {"sort", "top_k", "approx_top_k", *DECIDING_OPERANDS}
# Near ties go the other way in any model, and a share p of them makes an error of about sqrt(p).
ALLOWANCE_FOR_TIES = 5
_MOST_GUILTY, _MOST_INNOCENT = 12, 3


@dataclasses.dataclass(frozen=True)
class RoundingFaults:
    causes: list[Cause]
    kept: list[SourceSite]  # What must be float32.
    is_from_ties: bool = False  # Whether the error is over the tolerance only because near ties flip.
    is_spread: bool = False  # Whether it is over it, and no few lines are to blame.


def _narrowed(items: Items, error_of: Callable[[Items], float], whole: float) -> Items:
    """Halves them for as long as one half makes nearly all of the error."""
    while len(items) > 1:
        halves: Any = items[len(items) // 2 :], items[: len(items) // 2]
        if (half := next((each for each in halves if error_of(each) >= 0.8 * min(whole, 1)), None)) is None:
            break
        items = half
    return items


@dataclasses.dataclass(frozen=True)
class _RoundingSearch:
    trials: Trials
    scale: float
    lanes: int

    def error(self, is_on: Callable[[Rounding], bool], window: tuple[int, int] = EVERY_STEP) -> float:
        purpose = "looking for coarse roundings"
        errors = self.trials.run(
            purpose, lambda each: UNBOUNDED if is_on(each) else OFF, self.scale, window, self.lanes
        )
        return self.trials.size_of(errors)

    def of_sites(self, *groups: Collection[SourceSite]) -> float:
        sites = set().union(*groups)
        return self.error(lambda each: each.site in sites) if sites else 0

    def guilty(self, lines: list[list[SourceSite]], target: float) -> list[tuple[list[SourceSite], float]]:
        """Takes lines away until the rest make little error. It gives the sites of each, and their error."""
        found: list[tuple[list[SourceSite], float]] = []
        innocent = 0
        while (rest := min(self.of_sites(*lines), 1)) > target and len(found) < _MOST_GUILTY:
            # What magnifies one rounding magnifies the earlier ones too, so the search is for the last.
            last = (
                bisect.bisect_left(
                    range(len(lines)), True, lo=1, key=lambda i: self.of_sites(*lines[i:]) < rest / 2
                )
                - 1
            )
            line = lines.pop(last)
            if (own := self.of_sites(line)) > max(target, rest / 3):
                sites = _narrowed(line, self.of_sites, own)
                found.append((sites, self.of_sites(sites)))
                lines[last:last] = filter(None, [[site for site in line if site not in sites]])
            elif (innocent := innocent + 1) == _MOST_INNOCENT or rest < 2 * target:
                break
        return found

    def cause(self, sites: list[SourceSite], error: float) -> Cause:
        own = [each for each in self.trials.roundings if each.site in sites]
        forward = {each for each in own if not self.trials.is_backward(each)}
        is_backward = len(forward) < len(own) and self.error(forward.__contains__) < min(error, 1) / 2
        own = [each for each in own if (each in forward) != is_backward]

        def of_layers(layers: Collection[Any], window: tuple[int, int] = EVERY_STEP) -> float:
            return self.error({each for each in own if each.layer in layers}.__contains__, window)

        layers = list(dict.fromkeys(each.layer for each in own))
        layers = _narrowed(layers, of_layers, of_layers(layers))
        # JAX moves the cast of a weight out of the loop that uses it.
        loops = max((each.loops for each in own if each.layer is layers[0]), key=len)
        steps = range(math.prod(length for length, _ in loops))
        steps = _narrowed(steps, lambda some: of_layers(layers, (some[0], some[-1])), of_layers(layers))
        amount = f"changes the gradients by {error:.0%}" if error < math.inf else "leads to inf or NaN"
        detail = f"rounding to {own[0].dtype} here alone {amount}"
        at = steps_of(steps[0], loops) if len(steps) == 1 else ()
        return Cause("rounding", is_backward, layers[0], error, detail, list(sites), at, len(layers) == 1)


def _executions(trials: Trials, sites: Collection[SourceSite]) -> int:
    layers = {
        each.layer: each.loops
        for each in trials.roundings
        if each.site in sites and not trials.is_backward(each)
    }
    return sum(math.prod(length or 1 for length, _ in loops) for loops in layers.values())


def _feeds(
    trials: Trials,
    earlier: Collection[SourceSite],
    later: Collection[SourceSite],
    guilty: Collection[SourceSite],
) -> bool:
    """Whether the earlier sites' values reach the later ones, and never by way of an innocent site."""
    forward = [each for each in trials.roundings if not trials.is_backward(each)]
    graph = trials.program.graph
    after = graph.reached(each.result for each in forward if each.site in earlier)
    between = after & graph.reached((each.result for each in forward if each.site in later), backwards=True)
    return bool(between) and all(each.site in guilty for each in forward if each.result in between)


def coarse_roundings(trials: Trials, scale: float, tolerance: float) -> RoundingFaults:
    floor = trials.unbounded((), scale)
    if (floor.parts > PART_LIMIT).any():
        trials.repeat_in_float32()
    if (whole := trials.size_of(floor)) <= tolerance:
        return RoundingFaults([], [])
    graph = trials.program.graph
    downstream = graph.reached(each.result for each in trials.roundings)
    search = _RoundingSearch(
        trials, scale, 1 + any(graph.makers.get(value) in _DECISIONS for value in downstream)
    )
    if is_from_ties := search.of_sites(trials.every_site) <= tolerance:
        tolerance, search = ALLOWANCE_FOR_TIES * tolerance, _RoundingSearch(trials, scale, 1)
        if whole <= tolerance:
            return RoundingFaults([], [], is_from_ties=True)
    error = search.of_sites(trials.every_site)

    lines: dict[str, list[SourceSite]] = {}
    for site in trials.every_site:
        lines.setdefault(site.source, []).append(site)
    usual = 2 * max(float(jnp.finfo(each.dtype).eps) for each in trials.roundings)
    found = search.guilty(list(lines.values()), tolerance / 3 if is_from_ties else min(usual, tolerance / 2))
    kept = [site for sites, _ in found for site in sites]
    rest = search.of_sites(set(trials.every_site).difference(kept))
    found = [(sites, own) for sites, own in found if own > tolerance / 2]
    is_most = _executions(trials, kept) > max(2, _executions(trials, set(trials.every_site)) / 2)
    worst = max((own for _, own in found), default=0)
    is_thin = (rest > error / 2 and worst <= tolerance) or (is_most and worst < min(whole, 1) / 3)
    if is_thin or (is_from_ties and is_most):
        return RoundingFaults([], [], is_from_ties, is_spread=True)

    causes: list[Cause] = []
    for sites, own in sorted(found, key=lambda each: -trials.every_site.index(each[0][0])):
        same = (c for c in causes if min(own, 1) < 3 * c.error and _feeds(trials, sites, c.sites[:1], kept))
        if cause := next(same, None):
            cause.sites += sites
        else:
            causes.append(search.cause(sites, own))
    is_spread = rest > tolerance
    return RoundingFaults(causes, trials.every_site if is_spread else kept, is_spread=is_spread)
