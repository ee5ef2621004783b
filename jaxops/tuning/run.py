"""Tunes one op after another, for as long as there is time."""

import collections
import concurrent.futures
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.backends import devices
from jaxops.base import tuning_file
from jaxops.base.settings import using_kernel
from jaxops.ops.specs.samples import DTYPES, Sample
from jaxops.ops.specs.spec import Spec
from jaxops.tuning import plan
from jaxops.tuning.case import Case
from jaxops.tuning.device_check.case import case_of
from jaxops.tuning.device_check.outcome import outcomes
from jaxops.tuning.device_check.table import LARGE
from jaxops.tuning.trial import Trial, here

SECONDS = 270


class _OutOfTimeError(Exception):
    pass


class _Tuner:
    def __init__(self, pool: concurrent.futures.Executor, deadline: float) -> None:
        self.pool, self.deadline = pool, deadline
        self.failures: list[str] = []

    def _in_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise _OutOfTimeError

    def _each(self, fn: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Compiling takes most of the time, and threads can share it. Nothing is timed meanwhile."""

        def run(job: tuple[Any, ...]) -> Any:
            self._in_time()
            return fn(*job)

        return list(self.pool.map(run, jobs))

    @np.errstate(all="ignore")
    def _check(self, spec: Spec, sample: Sample, kernels: Sequence[str]) -> list[str]:
        case, failed = case_of(spec, sample), []
        for kernel in kernels:
            with using_kernel(kernel):
                (outcome,) = outcomes(case, [kernel.partition(":")[0]], interpret=False)
            if outcome.verdict == "FAIL":
                failed.append(kernel)
                self.failures.append(f"FAIL {kernel} on {spec.name}, {sample}: {outcome.why}")
        return failed

    def _compile(self, trial: Trial, kernel: str) -> bool:
        try:
            trial.compile(kernel)
        except Exception as error:  # Each of the compilers raises its own kind.
            self._fail(trial, kernel, f"{type(error).__name__}: {error}")
            return False
        return True

    def _fail(self, trial: Trial, kernel: str, why: str) -> None:
        self.failures.append(
            f"FAIL {kernel} on {trial.case.group}, {trial.case.dtype}, {trial.case.size}: {why}"
        )

    def entries(self, spec: Spec, dtype: str) -> Iterator[tuning_file.Entry]:
        self._in_time()
        cases = [
            Case.of(spec, group, dtype, shape)
            for group, benchmark in spec.timed.items()
            for shape in plan.shapes(benchmark.rank) * benchmark.is_tuned
        ]
        trials = [trial for trial in map(Trial, cases) if trial.kernels]
        kernels = list(dict.fromkeys(kernel for trial in trials for kernel in trial.kernels))
        samples = spec.checked(DTYPES[dtype], LARGE) if kernels else ()
        wrong = set().union(*self._each(self._check, [(spec, each, ["xla", *kernels]) for each in samples]))
        jobs = [(t, name) for t in trials for name in ("xla", *(k for k in t.kernels if k not in wrong))]
        compiled = [job for job, did in zip(jobs, self._each(self._compile, jobs), strict=True) if did]
        for trial in (trial for trial in trials if (trial, "xla") in compiled):
            self._in_time()
            entries, failures = trial.run([name for name in trial.kernels if (trial, name) in compiled])
            for kernel, why in failures.items():
                self._fail(trial, kernel, why)
            yield from entries


def _summary(entries: Sequence[tuning_file.Entry]) -> str:
    wins = collections.Counter(entry.winner for entry in entries).most_common()
    counts = ", ".join(f"{name} {count}" for name, count in wins)
    return f"wins: {counts}" if wins else "only XLA can run it here"


def tune(
    output: Path,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    seconds: float = SECONDS,
) -> bool:
    """Whether something was tuned and nothing failed. What is None means all."""
    start, device, specs = time.monotonic(), devices.description(here().platform), plan.tuned_specs()
    jobs = list(dict.fromkeys((op, dtype) for dtype in dtypes or DTYPES for op in ops or specs))
    print(f"Tuning for {device}, with JAX {jax.__version__}, for up to {seconds:g} s", flush=True)
    entries: list[tuning_file.Entry] = []
    done = 0
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        tuner = _Tuner(pool, start + seconds)
        for op, dtype in jobs:
            print(f"[{done + 1:2}/{len(jobs)}] {op:22} {dtype:9}", end="", flush=True)
            try:
                found = list(tuner.entries(specs[op], dtype))
            except _OutOfTimeError:  # Small sizes alone would speak for the large ones, so none is kept.
                left = ", ".join(" ".join(job) for job in jobs[done:])
                print(f"out of time\nThese keep the built-in choices, unless you raise --seconds: {left}")
                break
            entries, done = entries + found, done + 1
            print(f"{time.monotonic() - start:4.0f} s  {_summary(found)}", flush=True)
    print(*tuner.failures, sep="\n", end="\n" * bool(tuner.failures))
    if not done:
        print(f"Nothing was tuned, so {output} is as it was.")
        return False
    output.write_text(tuning_file.to_text(device, entries), encoding="utf-8")
    print(f"Wrote {output}. To use it, set JAXOPS_TUNING to its path, or call jaxops.config(tuning=...).")
    return not tuner.failures
