"""Prints what jaxops does in a training step, and what that step costs."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax

from jaxops.explain import Report

TIMED_STEPS = 15


def print_ops(report: Report) -> None:
    for fusion in report.fused:
        details = [fusion.activation] * bool(fusion.activation) + ["bias"] * fusion.bias
        print(f"fused into {' + '.join([fusion.op, *map(str, details)])}: {fusion.calls} a step")
    for row in report.kernels:
        print(f"{row.op}: {row.calls} a step on {row.implementation}{row.why and f' ({row.why})'}")


def _median_seconds(steps: Mapping[str, Any], inputs: Any) -> dict[str, float]:
    """They take turns, so that a busy machine slows all alike. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + TIMED_STEPS):
        for name, step in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*inputs))
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def print_costs(ours: Any, rivals: Mapping[str, Any], *inputs: Any) -> None:
    """Of jitted steps on the same inputs."""
    steps = {name: step.lower(*inputs).compile() for name, step in {"jaxops": ours, **rivals}.items()}
    seconds = _median_seconds(steps, inputs)
    mebibytes = {name: step.memory_analysis().temp_size_in_bytes / 2**20 for name, step in steps.items()}
    print(f"\n{'':20}{'step time':>17}{'temporary memory':>20}")
    for name in steps:
        slower, larger = seconds[name] / seconds["jaxops"], mebibytes[name] / mebibytes["jaxops"]
        print(
            f"{name:20}{1e3 * seconds[name]:7.1f} ms {slower:5.2f}x{mebibytes[name]:9.1f} MiB {larger:4.1f}x"
        )
    print(flush=True)
