"""The course of one diagnosis: the runs, the searches, the fix, and its check under autocast itself."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxops.amp.autocast import autocast
from jaxops.diagnose.causes import Cause
from jaxops.diagnose.errors import Errors
from jaxops.diagnose.fixes import FIXED, Scales, wider_fix
from jaxops.diagnose.pieces import Pieces
from jaxops.diagnose.progress import Progress
from jaxops.diagnose.ranges import RUINOUS, out_of_range
from jaxops.diagnose.roundings import RoundingFaults, coarse_roundings
from jaxops.diagnose.sites import SourceSite
from jaxops.diagnose.subject import PureFunction, Transform
from jaxops.diagnose.switched import Switched
from jaxops.diagnose.trials import PART_LIMIT, Trials, limits_of_harm
from jaxops.diagnose.unfold import Unfolded
from jaxops.ir.jaxprs import Program


@dataclasses.dataclass(frozen=True)
class DiagnoseOptions:
    policy: Any
    options: Mapping[str, Any]  # Autocast's, but for the two kinds of scopes and `quantize`.
    full_scopes: tuple[Any, ...]
    loss_scale: float
    tolerance: float
    quantize: Any
    half_scopes: tuple[Any, ...]
    tolerance_in_8_bits: float

    def autocast(
        self, patterns: Sequence[str] = (), half: Sequence[str] | None = None, **changes: Any
    ) -> Transform:
        """It quantises only if it is given `half`, which are more `half_scopes`."""
        if half is not None:
            changes |= {"quantize": self.quantize, "half_scopes": [*self.half_scopes, *half]}
        return autocast(
            self.policy, **{**self.options, **changes}, full_scopes=[*self.full_scopes, *patterns]
        )


@dataclasses.dataclass(frozen=True)
class Outcome:
    before: Errors
    after: Errors
    loss_scale: float
    causes: Sequence[Cause] = ()
    patterns: Sequence[str] = ()
    faults: RoundingFaults = dataclasses.field(default_factory=lambda: RoundingFaults([], []))
    needs_float32: bool = False
    is_fixed: bool = True
    written_in_half: Sequence[
        SourceSite
    ] = ()  # Where the program has 16 bits of its own, so no pattern helps.


def _worst_first(causes: list[Cause]) -> list[Cause]:
    """They come in the order in which harm starts, which stands unless a later one is far worse."""
    ordered = []
    while causes:
        worst = min(max(cause.error for cause in causes), RUINOUS)
        is_fatal = any(cause.error == math.inf for cause in causes)
        first = next(c for c in causes if (c.error == math.inf if is_fatal else c.error >= worst / 2))
        ordered.append(first)
        causes = [cause for cause in causes if cause is not first]
    return ordered


class Examination:
    def __init__(self, subject: PureFunction, settings: DiagnoseOptions, progress: Progress) -> None:
        self.settings = settings
        # A fused op spans several lines, and is never less accurate than they are. So the search is without.
        self.trials = Trials(subject, settings.autocast(fuse=False), progress)
        self._programs: dict[Any, Pieces] = {}
        self._errors: dict[Any, Errors] = {}

    def _program(self, patterns: tuple[str, ...], half: tuple[str, ...] | None) -> Program:
        if not (patterns or self.settings.options.get("fuse") or half is not None):
            return self.trials.jaxpr
        with warnings.catch_warnings():  # The report says so itself.
            warnings.filterwarnings("ignore", "autocast runs none of", RuntimeWarning)
            return self.trials.subject.gradient(self.settings.autocast(patterns, half))

    def real(
        self,
        patterns: tuple[str, ...],
        scale: float,
        purpose: str = "with the fix",
        half: tuple[str, ...] | None = None,
    ) -> Errors:
        """Under autocast itself, in its own dtypes."""
        key = patterns, None if half is None else frozenset(half)
        if (key, scale) not in self._errors:
            self.trials.progress(purpose)
            if key not in self._programs:
                self._programs[key] = Pieces(Unfolded(self._program(patterns, half)))
            self._errors[key, scale] = self.trials.errors_of(self._programs[key], scale)[0]
        return self._errors[key, scale]

    def _patterns(self, kept: Sequence[SourceSite]) -> tuple[str, ...]:
        return tuple(self.trials.sites.patterns(dict.fromkeys(kept), self.trials.every_site))

    def outcome(self) -> Outcome:
        trials, scale, tolerance = self.trials, self.settings.loss_scale, self.settings.tolerance
        before = self.real((), scale, "under autocast")
        faults, causes = RoundingFaults([], []), list[Cause]()
        if trials.roundings and (trials.size_of(before) > tolerance or np.any(before.parts > PART_LIMIT)):
            faults = coarse_roundings(trials, scale, tolerance)
            causes = out_of_range(trials, set(faults.kept), scale, tolerance) if trials.has_float16 else []
        needed = [site for cause in causes if not cause.is_backward for site in cause.sites]
        blamed = {site for cause in causes for site in cause.sites}
        causes += [cause for cause in faults.causes if cause.layer.site not in blamed]
        kept = list(dict.fromkeys([*needed, *faults.kept]))
        new_scale = Scales(trials).largest(set(kept))
        if not causes:
            after = before if new_scale == scale else self.real((), new_scale)
            if after.total > max(tolerance, 2 * before.total):  # A rule of the user's may not be linear.
                after, new_scale = before, scale
            return Outcome(before, after, new_scale, faults=faults, is_fixed=after.total < math.inf)

        floor = trials.unbounded(set(faults.kept), scale)
        after = self.real(self._patterns(kept), new_scale)
        if trials.has_float16 and trials.excess(after, floor, FIXED):
            kept, new_scale = wider_fix(trials, kept, floor, tolerance)
        if self.settings.options.get("fuse"):
            causes, kept = self._despite_fusion(causes, kept, new_scale, floor)
        after = self.real(self._patterns(kept), new_scale)
        is_fixed = not trials.excess(after, floor, limits_of_harm(tolerance))
        return Outcome(
            before,
            after,
            new_scale,
            _worst_first(causes),
            self._patterns(kept),
            faults,
            needs_float32=set(kept).issuperset(trials.every_site),
            is_fixed=is_fixed,
            written_in_half=() if is_fixed else self._written_in_half(kept),
        )

    def _despite_fusion(
        self, causes: list[Cause], kept: list[SourceSite], scale: float, floor: Errors
    ) -> tuple[list[Cause], list[SourceSite]]:
        """Without those that a fused op fixes by itself, as it does the overflow of attention's scores."""
        for cause in list(causes):
            fewer = [site for site in kept if site not in cause.sites]
            may_go = len(causes) > 1 and len(fewer) < len(kept) and not cause.is_backward
            if may_go and not self.trials.excess(self.real(self._patterns(fewer), scale), floor, FIXED):
                causes, kept = [each for each in causes if each is not cause], fewer
        return causes, kept

    def _written_in_half(self, kept: Sequence[SourceSite]) -> list[SourceSite]:
        plain = Switched(self.trials.subject.gradient(), self.trials.sites, ())
        lines = {each.site.handle for each in plain.roundings}
        return [site for site in kept if site.handle in lines]
