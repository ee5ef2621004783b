"""Measures what this machine can do at best: its multiply-add peak and its copy bandwidth."""

import concurrent.futures
import ctypes
import dataclasses
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.tuning.case import Case

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SECONDS, _STEPS = 2, 5_000_000
# Several times any cache.
_CPU_COPY_BYTES, _ACCELERATOR_COPY_BYTES = 2**28, 2**30
_MATRIX_SIDE, _QUEUED_CALLS = 8192, 10


@dataclasses.dataclass(frozen=True)
class Limits:
    flops: dict[str, float]  # A second, by dtype. Empty if the peak can't be measured.
    bandwidth: float  # Bytes read and written, a second.

    def seconds(self, case: Case) -> float | None:
        """The least that a case can take."""
        if case.flops and not self.flops:
            return None
        return max(case.traffic / self.bandwidth, case.flops and case.flops / self.flops[case.dtype])

    def __str__(self) -> str:
        peaks = [f"{flops / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, flops in self.flops.items()]
        if len(set(self.flops.values())) == 1:
            peaks = [peaks[0].partition(" in ")[0]]
        peak = ", ".join(peaks) or "unknown without a C compiler"
        return f"Multiply-add peak {peak}; copy bandwidth {self.bandwidth / 1e9:,.1f} GB/s."


def _best_rate(work: Callable[[], float]) -> float:
    """Noise only ever slows a machine, so its limit is the best of several tries."""
    work()
    rates: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < deadline or len(rates) < 3:
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def _on_every_core(work: Callable[[int], float]) -> float:
    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:  # ctypes and NumPy release the GIL.
        return _best_rate(lambda: sum(pool.map(work, range(CORES))))


def _loop_rate(loop: Any) -> float:
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_double
    return _on_every_core(lambda core: loop(_STEPS))


def _cpu_peaks(dtypes: Sequence[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("peak.c"), Path(folder, "peak.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        try:
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError):
            return {}
        loops = ctypes.CDLL(str(library))
    peaks = dict.fromkeys(dtypes, _loop_rate(loops.multiply_add))  # Any dtype can be widened to float32.
    if "bfloat16" in peaks and hasattr(loops, "multiply_add_pairs"):
        peaks["bfloat16"] = max(peaks["bfloat16"], _loop_rate(loops.multiply_add_pairs))
    if peaks.pop("int8", None) and hasattr(loops, "multiply_add_quads"):
        peaks["int8"] = _loop_rate(loops.multiply_add_quads)
    return peaks


def _cpu_bandwidth() -> float:
    source, target = np.ones((2, CORES, max(_CPU_COPY_BYTES // CORES, 2**25)), np.uint8)

    def copy(core: int) -> float:
        np.copyto(target[core], source[core])
        return 2 * source[core].nbytes

    return _on_every_core(copy)


def _queued_rate(fn: Callable[[jax.Array], Any], argument: jax.Array, amount: float) -> float:
    step = jax.jit(fn)

    def work() -> float:
        jax.block_until_ready([step(argument) for _ in range(_QUEUED_CALLS)])
        return _QUEUED_CALLS * amount

    return _best_rate(work)


def through_xla(
    dtypes: Sequence[str], side: int = _MATRIX_SIDE, size: int = _ACCELERATOR_COPY_BYTES
) -> Limits:
    """For accelerators. The matrices are random, since zeros draw less power and so run faster."""
    matrix = jax.random.normal(jax.random.key(0), (side, side))
    flops = {dtype: _queued_rate(lambda a: a @ a, matrix.astype(dtype), 2 * side**3) for dtype in dtypes}
    return Limits(flops, _queued_rate(jnp.copy, jnp.ones(size // 4, jnp.float32), 2 * size))


def measure(dtypes: Sequence[str]) -> Limits:
    if jax.default_backend() != "cpu":
        return through_xla(dtypes)
    return Limits(_cpu_peaks(dtypes), _cpu_bandwidth())
