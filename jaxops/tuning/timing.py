"""Times contenders in turn, so that a noisy machine slows them all alike."""

import ctypes
import dataclasses
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")
Results = TypeVar("Results")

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


def in_order(results: Results) -> Results:
    """A CPU may run the next program beside this one, as no step can. An accelerator keeps their order."""
    return jax.block_until_ready(results) if jax.default_backend() == "cpu" else results


def keep_freed_memory() -> None:
    """For the rest of the process. Call it before JAX starts its threads.

    glibc gives large buffers back to the system. Faulting them in again can double a lone op's time, by the
    chance of where they lay, while in a step the ops share one buffer.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _settle(contender: Callable[[], Any]) -> None:
    time.sleep(_SETTLE_SECONDS)


def _sample(contender: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _MIN_SAMPLE_SECONDS or not calls:
        contender()
        calls += 1
    return elapsed / calls


def interleaved(
    contenders: Mapping[Name, Callable[[], Any]],
    seconds: float,
    rounds: int = 7,
    before: Callable[[Callable[[], Any]], Any] = _settle,
) -> dict[Name, Timing]:
    """Goes on for at least that many seconds and rounds. Each contender must wait for its results.

    `before` gets each contender ahead of its turn, and isn't timed.
    """
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    deadline, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < deadline:
        for name, contender in contenders.items():
            before(contender)
            samples[name].append(_sample(contender))
        done += 1
    return {name: Timing.of(times) for name, times in samples.items()}
