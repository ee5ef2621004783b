"""Times contenders in turn, so that a noisy machine slows them all alike."""

import dataclasses
import statistics
import time
from collections.abc import Mapping

from bench.contenders import Contender

_MIN_ROUNDS = 7
# Tiny cases are repeated for this long in each sample.
_MIN_SAMPLE_SECONDS = 0.005
# The idle threads of the last contender spin for a while, on the cores that the next one needs.
_SETTLE_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Timing:
    median: float
    spread: float  # The interquartile range, as a share of the median.

    def __str__(self) -> str:
        return f"{self.median * 1e3:.3g} ms ±{self.spread / 2:.0%}"


def _sample(contender: Contender) -> float:
    time.sleep(_SETTLE_SECONDS)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _MIN_SAMPLE_SECONDS:
        contender()
        calls += 1
    return elapsed / calls


def interleaved(contenders: Mapping[str, Contender], seconds: float) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _MIN_ROUNDS or time.perf_counter() < deadline:
        for name, contender in contenders.items():
            samples[name].append(_sample(contender))
        rounds += 1

    def summary(times: list[float]) -> Timing:
        low, median, high = statistics.quantiles(times)
        return Timing(median, (high - low) / median)

    return {name: summary(times) for name, times in samples.items()}
