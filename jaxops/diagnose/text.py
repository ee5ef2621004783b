"""The report as text that fits on a screen."""

import math
import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.base.sources import code_at
from jaxops.explain.report import aligned

WIDTH = 100
_MOST_FINDINGS, _MOST_PARAMETERS, _LONGEST_NAME = 3, 5, 50


def percent(error: float) -> str:
    if not math.isfinite(error):
        return "not finite"
    return f"{100 * error:.2g}%" if error < 0.1 else f"{error:.0%}" if error < 100 else f"{error:.1e}"


def shortened(name: str, width: int) -> str:
    """On one line. The end of a path says the most."""
    name = "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)
    return name if len(name) <= width else f"...{name[3 - width :]}"


def table(parameters: Sequence[Any]) -> str:
    def row(each: Any) -> list[str]:
        errors = ["noise in float32", ""] if each.is_noise else map(percent, (each.error, each.error_after))
        return [shortened(each.name, _LONGEST_NAME), "x".join(map(str, each.shape)) or "scalar", *errors]

    return aligned(["parameter", "shape", "gradient error", "with the fix"], map(row, parameters))


def _wrapped(sentence: str, indent: str = "") -> str:
    return textwrap.fill(
        sentence,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _place(title: str, where: Any, *notes: str) -> Iterator[str]:
    """Of a finding, or of the model's own fault."""
    steps = ", then ".join(map(str, where.steps))
    parts = [
        f"in {shortened(where.scope, _LONGEST_NAME)}" * bool(where.scope),
        f"at step {steps}" * bool(steps),
    ]
    line = os.path.basename(where.source) or "a line that is not yours"
    yield _wrapped(", ".join(filter(None, [f"{title} at {line}", *parts, *notes])))
    if code := code_at(where.source):
        yield f"       {code}" if len(code) <= WIDTH - 7 else f"       {code[: WIDTH - 10]}..."


def _finding(number: int, finding: Any) -> Iterator[str]:
    weight = f"with {shortened(finding.parameter, _LONGEST_NAME)}" * bool(finding.parameter)
    caller = "".join(f"called from {os.path.basename(line)}" for line in finding.callers[:1])
    direction = f" in the {finding.direction}" * (finding.kind != "quantization")
    yield from _place(f"{number}. {finding.kind.capitalize()}{direction}", finding, weight, caller)
    count = len(finding.related)
    related = f" {count} more {'line goes' if count == 1 else 'lines go'} wrong for the same reason." * bool(
        count
    )
    yield _wrapped(f"{finding.op}: {finding.detail}.{related}", "   ")


def screen(report: Any) -> str:
    blocks = [_wrapped(report.verdict)]
    if fault := report.own_fault:
        place = _place(f"It starts in the {fault.direction}", fault) if fault.direction else ()
        return "\n".join([*blocks, "", *place, _wrapped(f"{fault.detail}.", "   ")])
    blocks += ("\n".join(_finding(*each)) for each in enumerate(report.findings[:_MOST_FINDINGS], 1))
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        blocks.append(f"report.findings has {more} more.")
    blocks.append(textwrap.indent(report.call, "    "))
    worst = sorted(report.parameters, key=lambda each: (each.is_noise, -each.error))
    more = len(worst) - _MOST_PARAMETERS
    blocks.append(table(worst[:_MOST_PARAMETERS]) + f"\nreport.table() has {more} more." * (more > 0))
    return "\n\n".join(blocks)
