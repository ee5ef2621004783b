"""Finds the layers that 8 bits harm most, by running the batch with only some of them quantised."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxops.diagnose.errors import Errors
from jaxops.diagnose.examination import Examination, Outcome
from jaxops.diagnose.sites import CallContext, SourceSite
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.ir.calls import Call, is_call
from jaxops.ir.walk import Visit, walk

_MOST_LAYERS, _MOST_SPLITS = 8, 32
# One parameter's error counts for this share of itself: a healthy model's worst is a few times the total.
_WEIGHT_OF_A_PART = 0.3
# A layer stands out, even in a healthy model, from this share of the tolerance and this multiple of the rest.
_NOTABLE_SHARE, _NOTABLE_MULTIPLE = 0.4, 3


class Harm(NamedTuple):
    pattern: str
    site: SourceSite
    error: float  # With this alone in 8 bits.


@dataclasses.dataclass(frozen=True)
class EightBitOutcome:
    before: Errors
    after: Errors
    count: int  # Of the places that `half_scopes` can tell apart.
    harms: Sequence[Harm] = ()
    is_healthy: bool = True
    is_fixed: bool = True


def _context(visit: Visit) -> CallContext:
    context = CallContext()
    for eqn in visit.path:
        context = context.at(eqn)
        context = context.inside(eqn.params["name"]) if is_call(eqn, Call.JIT) else context
    return context


def _places(examination: Examination, full_scopes: Sequence[str]) -> dict[str, SourceSite]:
    """Of the quantised layers, by the pattern that names each."""
    trials = examination.trials
    program = trials.subject.gradient(examination.settings.autocast(full_scopes, (), fuse=False))
    visits = (visit for visit in walk(program) if visit.eqn.primitive is kernel_p)
    quantised = (visit for visit in visits if visit.eqn.params["call"].stage.eight_bits)
    sites = dict.fromkeys(trials.sites.of(_context(visit)) for visit in quantised)
    return {pattern: site for site in sites for pattern in trials.sites.patterns([site], sites)}


def _worst_first(patterns: list[str], harm_of: Callable[[list[str]], float]) -> list[str]:
    """Squared errors roughly add up, so it keeps halving the group with the most for its size."""
    groups, found, splits = [patterns], list[str](), 0
    while groups and len(found) < _MOST_LAYERS and (splits < _MOST_SPLITS or not found):
        worst = max(groups, key=lambda group: harm_of(group) ** 2 / len(group))
        groups.remove(worst)
        if len(worst) == 1:
            found += worst
        else:
            groups += [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
            splits += 2
    return sorted(found, key=lambda pattern: -harm_of([pattern]))


def examine_8_bits(examination: Examination, outcome: Outcome) -> EightBitOutcome:
    """After the fix for 16 bits, which `outcome` has."""
    trials, settings, fix = examination.trials, examination.settings, tuple(outcome.patterns)
    tolerance, places = settings.tolerance_in_8_bits, _places(examination, fix)
    trials.repeat_in_float32()

    def size(errors: Errors) -> float:
        return min(
            max(trials.size_of(errors), _WEIGHT_OF_A_PART * errors.parts[trials.is_sound].max(initial=0)), 1e6
        )

    def without(patterns: Sequence[str]) -> Errors:
        return examination.real(fix, outcome.loss_scale, "with some layers in 8 bits", tuple(patterns))

    def harm_of(patterns: list[str]) -> float:
        errors = without([pattern for pattern in places if pattern not in patterns])
        return math.sqrt(max(size(errors) ** 2 - size(outcome.after) ** 2, 0))

    before, total = examination.real((), settings.loss_scale, "in 8 bits", ()), harm_of(list(places))
    chosen: list[str] = []
    for pattern in (
        _worst_first(list(places), harm_of) if places and total > _NOTABLE_SHARE * tolerance else ()
    ):
        harm = harm_of([pattern])
        others = harm_of([each for each in places if each not in (*chosen, pattern)])
        typical = (
            others / math.sqrt(len(places) - len(chosen) - 1) if len(places) > len(chosen) + 1 else math.inf
        )
        if size(without(chosen)) <= tolerance and harm <= max(
            _NOTABLE_SHARE * tolerance, _NOTABLE_MULTIPLE * typical
        ):
            break
        chosen.append(pattern)
    harms = [Harm(pattern, places[pattern], harm_of([pattern])) for pattern in chosen]
    after = without(chosen)
    return EightBitOutcome(
        before, after, len(places), harms, size(before) <= tolerance, size(after) <= tolerance
    )
