"""Times contenders in turn, so that a noisy machine slows them all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")

# Tiny cases are repeated for this long in each sample.
_MIN_SAMPLE_SECONDS = 0.005
# The idle threads of the last contender spin for a while, on the cores that the next one needs.
_SETTLE_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Timing:
    median: float
    spread: float  # The interquartile range, as a share of the median.

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(times) if len(times) > 1 else [times[0]] * 3
        return cls(median, (high - low) / median)

    def __str__(self) -> str:
        value, unit = (self.median, "s") if self.median >= 0.9995 else (self.median * 1e3, "ms")
        return f"{value:.3g} {unit} ±{self.spread / 2:.0%}"


def queued_calls() -> int:
    """How many calls to make before each wait. An accelerator works on while Python dispatches the next."""
    return 1 if jax.default_backend() == "cpu" else 20


def _sample(contender: Callable[[], Any], pause: float) -> float:
    time.sleep(pause)
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _MIN_SAMPLE_SECONDS or not calls:
        contender()
        calls += 1
    return elapsed / calls


def interleaved(
    contenders: Mapping[Name, Callable[[], Any]],
    seconds: float,
    rounds: int = 7,
    pause: float = _SETTLE_SECONDS,
) -> dict[Name, Timing]:
    """Goes on for at least that many seconds and rounds. Each contender must wait for its results."""
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    deadline, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < deadline:
        for name, contender in contenders.items():
            samples[name].append(_sample(contender, pause))
        done += 1
    return {name: Timing.of(times) for name, times in samples.items()}
