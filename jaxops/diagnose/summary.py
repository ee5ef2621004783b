"""Makes the report from what an examination found."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from jaxops.diagnose.advice import call_to_paste, verdict_on, verdict_on_8_bits
from jaxops.diagnose.causes import Cause
from jaxops.diagnose.eight_bits import EightBitOutcome, Harm
from jaxops.diagnose.examination import DiagnoseOptions, Outcome
from jaxops.diagnose.layers import ModelOp
from jaxops.diagnose.report import Finding, OwnFault, Parameter, Range, Report
from jaxops.diagnose.sites import SourceSite
from jaxops.diagnose.text import percent
from jaxops.diagnose.trials import Trials
from jaxops.policy import compute_dtype


def _parameter(trials: Trials, layer: ModelOp) -> str:
    return "" if layer.parameter is None else trials.subject.names[layer.parameter]


def _is_in_backward_rule(trials: Trials, site: SourceSite) -> bool:
    """Such a line may round values of the forward, which no loss scale changes."""
    forward = trials.program.graph.reached(trials.program.outputs[:1], backwards=True)
    return site.source != site.handle and not any(
        each.result in forward for each in trials.roundings if each.site == site
    )


def _finding(trials: Trials, cause: Cause) -> Finding:
    layer, site = cause.layer, cause.layer.site
    callers = dict.fromkeys(trials.sites.lines(layer.context))
    return Finding(
        cause.kind,
        "backward" if cause.is_backward or _is_in_backward_rule(trials, site) else "forward",
        site.source,
        site.scope,
        layer.name,
        cause.detail,
        float(cause.error),
        cause.steps,
        _parameter(trials, layer) * cause.is_one_layer,
        tuple(line for line in callers if line != site.source) * cause.is_one_layer,
        tuple(dict.fromkeys(each.source for each in cause.sites if each.source != site.source)),
    )


def _ranges(trials: Trials, scale: float, causes: Sequence[Cause]) -> list[Range]:
    records = trials.exact_records
    sizes: dict[ModelOp, dict[bool, tuple[float, float]]] = {}
    for each, faintest, peak in zip(trials.roundings, records.faintest, records.peak, strict=True):
        is_backward, known = trials.is_backward(each), sizes.setdefault(each.layer, {})
        if 0 < -faintest < math.inf:
            low, high = (float(size) * (scale if is_backward else 1) for size in (-faintest, peak))
            lowest, highest = known.get(is_backward, (low, high))
            known[is_backward] = min(low, lowest), max(high, highest)

    def of(layer: ModelOp) -> Range:
        source, scope = layer.site.source, layer.site.scope
        name = f"{_parameter(trials, layer) or scope or layer.name} ({os.path.basename(source)})"
        blamed = tuple(
            "backward" if cause.is_backward else "forward" for cause in causes if cause.layer is layer
        )
        return Range(name, source, scope, sizes[layer].get(False), sizes[layer].get(True), blamed)

    return list(map(of, sizes))


def summary(fn: Any, trials: Trials, settings: DiagnoseOptions, outcome: Outcome | OwnFault) -> Report:
    dtype, subject, exact = compute_dtype(settings.policy).name, trials.subject, float(trials.exact[0])
    common: dict[str, Any] = {"float32_loss": exact, "dtype": dtype, "examined_scale": settings.loss_scale}
    common["half_scopes"] = list(settings.half_scopes)
    if isinstance(outcome, OwnFault):
        what = "gradients are" if math.isfinite(exact) else "loss is"
        return Report(
            verdict=f"The {what} not finite even in float32, so this is the model's own fault.",
            is_healthy=False,
            findings=[],
            own_fault=outcome,
            loss_scale=settings.loss_scale,
            full_scopes=list(settings.full_scopes),
            call="",
            error=math.nan,
            error_after=math.nan,
            loss=math.nan,
            parameters=[],
            ranges=_ranges(trials, settings.loss_scale, ()),
            **common,
        )
    verdict, is_healthy = verdict_on(trials, outcome, dtype, settings.tolerance)
    errors = zip(
        subject.trained,
        outcome.before.parameters,
        outcome.after.parameters,
        trials.is_sound_parameter,
        strict=True,
    )
    full_scopes = [*settings.full_scopes, *outcome.patterns]
    return Report(
        verdict=verdict,
        is_healthy=is_healthy,
        findings=[_finding(trials, cause) for cause in outcome.causes],
        own_fault=None,
        loss_scale=outcome.loss_scale,
        full_scopes=full_scopes,
        call=call_to_paste(fn, settings, full_scopes, outcome.loss_scale, settings.half_scopes),
        error=outcome.before.total,
        error_after=outcome.after.total,
        loss=outcome.before.loss,
        parameters=[
            Parameter(subject.names[i], subject.arrays[i].shape, float(before), float(after), not is_sound)
            for i, before, after, is_sound in errors
        ],
        ranges=_ranges(trials, settings.loss_scale, outcome.causes),
        **common,
    )


def _harmed_layer(trials: Trials, harm: Harm) -> Finding:
    weights = {_parameter(trials, each.layer) for each in trials.roundings if each.site == harm.site} - {""}
    detail = f"with this alone in 8 bits, the gradients' error is {percent(harm.error)}"
    parameter = weights.pop() if len(weights) == 1 else ""
    return Finding(
        "quantization",
        "forward",
        harm.site.source,
        harm.site.scope,
        "linear",
        detail,
        harm.error,
        (),
        parameter,
    )


def with_8_bits(
    fn: Any, trials: Trials, settings: DiagnoseOptions, report: Report, outcome: EightBitOutcome
) -> Report:
    """`report` is of the model without them."""
    half_scopes = [*settings.half_scopes, *(harm.pattern for harm in outcome.harms)]
    errors = zip(
        report.parameters,
        outcome.before.parameters,
        outcome.after.parameters,
        trials.is_sound_parameter,
        strict=True,
    )
    verdict = verdict_on_8_bits(outcome)
    return dataclasses.replace(
        report,
        verdict=verdict if report.is_healthy else f"{report.verdict} {verdict}",
        is_healthy=report.is_healthy and outcome.is_healthy,
        findings=[*report.findings, *(_harmed_layer(trials, harm) for harm in outcome.harms)],
        half_scopes=half_scopes,
        call=call_to_paste(fn, settings, report.full_scopes, report.loss_scale, half_scopes),
        error=outcome.before.total,
        error_after=outcome.after.total,
        loss=outcome.before.loss,
        parameters=[
            Parameter(each.name, each.shape, float(before), float(after), not is_sound)
            for each, before, after, is_sound in errors
        ],
    )
