"""Runs one case on each implementation."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import numpy as np

from jaxops.base.settings import config
from jaxops.explain import explain
from jaxops.ops.specs.bounds import Bound
from jaxops.tuning.device_check.case import CheckCase


@dataclasses.dataclass(frozen=True)
class CheckResult:
    verdict: Literal["pass", "skip", "FAIL"]
    why: str = ""


def _why_skipped(case: CheckCase, implementation: str) -> str | None:
    try:
        kernels = explain(case.fn)(*case.arguments).kernels
    except ValueError as error:
        if refusal := re.match(r"implementation='\w+' can't run \w+: (.*)", str(error)):
            return refusal[1]
        raise
    if implementation != "xla" and all(row.implementation != implementation for row in kernels):
        return "this runs on XLA under any name"
    return None


def _violations(bounds: dict[str, Bound], results: Sequence[np.ndarray]) -> Iterator[str]:
    for (name, bound), result in zip(bounds.items(), results, strict=True):
        try:
            bound(result)
        except AssertionError as error:
            yield f"{name} {str(error).removeprefix('actual ')}"


def _outcome(case: CheckCase, implementation: str, interpret: bool) -> CheckResult:
    with config(implementation=implementation, interpret=interpret):
        if why := _why_skipped(case, implementation):
            return CheckResult("skip", why)
        run = jax.jit(case.fn)
        results = jax.device_get(run(*case.arguments))
        violations = list(_violations(case.bounds, results))
        # The interpreters look for races themselves, and XLA and cuDNN make no such promise.
        if not interpret and implementation not in ("xla", "cudnn"):
            again = jax.device_get(run(*case.arguments))
            if any(a.tobytes() != b.tobytes() for a, b in zip(results, again, strict=True)):
                violations.append("a second run gives other bits")
    return CheckResult("FAIL", "; ".join(violations)) if violations else CheckResult("pass")


def outcomes(case: CheckCase, implementations: Sequence[str], interpret: bool) -> Iterator[CheckResult]:
    for implementation in implementations:
        try:
            yield _outcome(case, implementation, interpret)
        except Exception as error:  # A kernel that doesn't compile or launch has failed too.
            yield CheckResult("FAIL", f"{type(error).__name__}: {error}")
