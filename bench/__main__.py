"""Times forward plus backward against plain JAX, PyTorch if it is installed, and this machine's limits."""

import argparse
import concurrent.futures
import multiprocessing
import os
from typing import Any

from bench.options import parse
from bench.run import run

# By default glibc returns large buffers to the system, and faulting them in again can cost more than the op.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "20000000000",
    "MALLOC_ARENA_MAX": "1",
}


def _run_in_new_process(
    options: argparse.Namespace, malloc: str, earlier: list[dict[str, Any]]
) -> dict[str, Any]:
    """glibc reads its settings only at the start."""
    os.environ.update(_KEEP_FREED_MEMORY)
    if malloc == "default":
        for name in _KEEP_FREED_MEMORY:
            del os.environ[name]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some of a GPU's memory.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, options, malloc, earlier).result()


def main() -> None:
    options = parse(__doc__)
    records = [_run_in_new_process(options, "default" if options.malloc == "default" else "keep", [])]
    if options.whole and not options.malloc and records[0]["platform"] == "cpu":
        options.malloc, options.dtypes, options.parts = "both", options.dtypes[:1], ["ops"]
    if options.malloc == "both":
        print(flush=True)
        records.append(_run_in_new_process(options, "default", records))
    if options.plot:
        from bench import plot

        (plot.steps if "ops" not in options.parts else plot.sweep if options.sweep else plot.table)(
            records[0], options.plot
        )
    if failures := sum(len(row["failed"]) for record in records for row in record.get("rows", [])):
        raise SystemExit(f"{failures} contenders failed, and were not timed")


if __name__ == "__main__":
    main()
