"""Where a step's time goes on a CPU, from JAX's profiler."""

import collections
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bench.limits import CORES

_INSTRUCTION = re.compile(
    r'^\s*(?:ROOT )?%([\w.\-]+) = (?:.*custom_call_target="jaxops_(\w+)")?', re.MULTILINE
)
# XLA names an instruction for what it does. It gives products and some reductions to its YNNPACK library.
_XLA_KINDS = {
    "XLA: matmuls and large sums": r"ynn|dot|convolution",
    "XLA: gathers and scatters": r"gather|scatter",
    "XLA: copies and transposes": r"copy|transpose|concatenate",
    "XLA: elementwise": r"",
}


def _kind(instruction: str, our_target: str) -> str:
    if our_target:
        return re.sub(r"_(forward|backward).*", "", our_target)
    return next(kind for kind, pattern in _XLA_KINDS.items() if re.search(pattern, instruction))


def report(run: Callable[[], Any], program: str) -> dict[str, float]:
    """Each kind's share of the time in instructions, and the share of the cores' time that was idle."""
    kinds = {name: _kind(name, target) for name, target in _INSTRUCTION.findall(program)}
    totals = collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            start, used = time.perf_counter(), time.process_time()
            run()
            idle = 1 - (time.process_time() - used) / (CORES * (time.perf_counter() - start))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if event.name in kinds:
            totals[kinds[event.name]] += event.duration_ns
    shares = {kind: duration / totals.total() for kind, duration in totals.most_common()}
    print("  Its time:", ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items()))
    print(f"  The cores are idle for {idle:.1%} of it.", flush=True)
    return shares | {"idle": idle}
