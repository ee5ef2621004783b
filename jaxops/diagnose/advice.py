"""The verdict, and the call to paste."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from jaxops.base.dtypes import BFLOAT16, FLOAT16
from jaxops.diagnose.eight_bits import EightBitOutcome
from jaxops.diagnose.examination import DiagnoseOptions, Outcome
from jaxops.diagnose.roundings import ALLOWANCE_FOR_TIES
from jaxops.diagnose.text import percent
from jaxops.diagnose.trials import Trials
from jaxops.policy import compute_dtype


def _literal(pattern: Any) -> str:
    is_raw = isinstance(pattern, str) and re.fullmatch(r'[^"]*[^"\\]', pattern) and pattern.isprintable()
    return f'r"{pattern}"' if is_raw else repr(pattern)


def call_to_paste(
    fn: Any, settings: DiagnoseOptions, full_scopes: list[Any], scale: float, half_scopes: Sequence[Any] = ()
) -> str:
    dtype, name = compute_dtype(settings.policy), getattr(fn, "__name__", "")
    arguments = [
        name if name.isidentifier() else "fn",
        f'"c={ {FLOAT16: "f16", BFLOAT16: "bf16"}.get(dtype, dtype) }"',
    ]
    arguments += (f"{key}={value!r}" for key, value in settings.options.items())
    arguments += [f"full_scopes=[{', '.join(map(_literal, full_scopes))}]"] * bool(full_scopes)
    arguments += [
        f"quantize={settings.quantize!r}".replace("Recipe(", "jaxops.Recipe(").replace(
            "Format(", "jaxops.Format("
        )
    ] * bool(settings.quantize)
    arguments += [f"half_scopes=[{', '.join(map(_literal, half_scopes))}]"] * bool(half_scopes)
    lines = [f"mixed = jaxops.autocast({', '.join(arguments)})"]
    if dtype == FLOAT16 or scale != 1:
        exponent = math.log2(scale)
        number = f"2.0**{exponent:.0f}" if exponent.is_integer() else repr(scale)
        # By default a dynamic scale stops at 1.
        lines.append(f"loss_scale = jaxops.DynamicLossScale({number}{', min_loss_scale=0' * (scale < 16)})")
    return "\n".join(lines)


def _harm(trials: Trials, outcome: Outcome, tolerance: float) -> str:
    before = outcome.before
    if before.total == math.inf:
        return f"the {'gradients are' if math.isfinite(before.loss) else 'loss is'} not finite"
    harm = f"the gradients differ from float32's by {percent(before.total)}"
    if outcome.causes and before.total < tolerance:
        harm += f", and by up to {percent(before.parts[trials.is_sound].max(initial=0))} for some parameters"
    return harm


def _fix(outcome: Outcome) -> str:
    after = percent(outcome.after.total)
    if outcome.written_in_half:
        lines = list(dict.fromkeys(os.path.basename(each.handle) for each in outcome.written_in_half))
        own = f"The function has 16-bit dtypes of its own at {', '.join(lines[:3])}"
        return f"{own}, which full_scopes can't change. Make them float32."
    if not outcome.is_fixed:
        return f"The best fix found leaves the error {after}, so nothing short of float32 helps."
    if outcome.needs_float32:
        return "Nothing short of float32 helps: the call below leaves no op in 16 bits."
    return f"With the fix below, the gradients' error is {after}."


def verdict_on(trials: Trials, outcome: Outcome, dtype: str, tolerance: float) -> tuple[str, bool]:
    """And whether the model is healthy."""
    harm, error = _harm(trials, outcome, tolerance), outcome.before.total
    if not trials.roundings:
        return "Nothing in this function runs in 16 bits.", error <= tolerance
    if outcome.causes:
        return f"In {dtype} {harm}. {_fix(outcome)}", False
    if outcome.faults.is_spread:
        hint = (
            "If the model has been fitted to this very batch, so that its gradient is near zero, try another."
        )
        return (
            f"In {dtype} {harm}. That is spread over the model, and nothing short of float32 helps. {hint}",
            False,
        )
    if outcome.faults.is_from_ties:
        why = "Most of that is from near ties that go the other way, as at a ReLU, and not from any one op."
        return f"Healthy in {dtype}: {harm}. {why}", True
    if error > ALLOWANCE_FOR_TIES * tolerance:
        return f"In {dtype} {harm}, but no rounding that diagnose can switch off explains it.", False
    return f"Healthy in {dtype}: {harm}.", True


def verdict_on_8_bits(outcome: EightBitOutcome) -> str:
    if not outcome.count:
        return "No layer runs in 8 bits, and explain says why."
    harm = f"the gradients differ from float32's by {percent(outcome.before.total)}"
    opening = f"Healthy in 8 bits: {harm}." if outcome.is_healthy else f"In 8 bits {harm}."
    if not outcome.harms:
        return opening
    rest = "" if outcome.is_fixed else " The rest is spread over the model."
    return f"{opening} With the fix below, the gradients' error is {percent(outcome.after.total)}.{rest}"
