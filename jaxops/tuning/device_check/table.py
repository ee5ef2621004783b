"""Runs the cases, and prints a row for each op."""

import collections
import concurrent.futures
import os
from collections.abc import Sequence

import jax
import numpy as np

from jaxops.backends.devices import default_platform
from jaxops.backends.table import BACKENDS
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.samples import DTYPES, Sample, SampleSizes
from jaxops.ops.specs.spec import Spec
from jaxops.tuning.device_check.case import case_of
from jaxops.tuning.device_check.outcome import CheckResult, outcomes

# Several tiles each way, on any device.
LARGE = SampleSizes((512, 1024), (1237, 384), (301, 203), 512, 77)
INTERPRETED = SampleSizes((32, 128), (19, 128), (5, 256), 128, 128)
_MOST_THREADS = 8  # Most of the time goes to compiling, which threads can share.


def implementations_here(interpret: bool = False) -> list[str]:
    platform = default_platform()
    here = (each for each in BACKENDS if each.platform == platform or (interpret and each.has_interpreter))
    return ["xla", *dict.fromkeys(backend.implementation for backend in here)]


def _print_row(first: str, cells: Sequence[str]) -> None:
    print(first.ljust(24) + "".join(cell.ljust(24) for cell in cells).rstrip(), flush=True)


def _cell(column: Sequence[CheckResult], notes: dict[str, int]) -> str:
    """Numbers the reasons for skipping, in `notes`."""
    counts = collections.Counter(outcome.verdict for outcome in column)
    marks = {notes.setdefault(outcome.why, len(notes) + 1) for outcome in column if outcome.verdict == "skip"}
    text = next(
        (f"{verdict} {counts[verdict]}/{len(column)}" for verdict in ("FAIL", "pass") if counts[verdict]),
        "skip",
    )
    return f"{text} {sorted(marks) or ''}"


@np.errstate(all="ignore")
def report(
    implementations: Sequence[str] | None = None,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    *,
    interpret: bool = False,
) -> bool:
    """Whether some case passed and none failed. What is None means all."""
    names = implementations or implementations_here(interpret)
    device = jax.local_devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}{', with Pallas kernels interpreted' * interpret}")
    _print_row("op", names)

    @np.errstate(all="ignore")
    def run(spec: Spec, sample: Sample) -> list[CheckResult]:
        return list(outcomes(case_of(spec, sample), names, interpret))

    notes: dict[str, int] = {}
    totals, failures = collections.Counter[str](), []
    with concurrent.futures.ThreadPoolExecutor(
        1 if interpret else min(os.cpu_count() or 1, _MOST_THREADS)
    ) as pool:
        for op in ops or SPECS:
            cases = [
                (f"{op}, {dtype}, {sample}", pool.submit(run, SPECS[op], sample))
                for dtype in dtypes or DTYPES
                for sample in SPECS[op].checked(DTYPES[dtype], INTERPRETED if interpret else LARGE)
            ]
            rows = [future.result() for _, future in cases]
            _print_row(op, [_cell(column, notes) for column in zip(*rows, strict=True)])
            for (label, _), row in zip(cases, rows, strict=True):
                totals.update(outcome.verdict for outcome in row)
                failures += [
                    f"FAIL {name} on {label}: {outcome.why}"
                    for name, outcome in zip(names, row, strict=True)
                    if outcome.verdict == "FAIL"
                ]
    print("", *(f"[{number}] skipped: {why}" for why, number in notes.items()), *failures, sep="\n")
    print(f"{totals['pass']} passed, {totals['FAIL']} failed, {totals['skip']} skipped")
    return bool(totals["pass"]) and not failures
