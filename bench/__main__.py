"""Times forward plus backward against jitted plain JAX and, when it is installed, PyTorch."""

import argparse
import collections
import importlib.util
import os
import platform
import re
import statistics
import sys

import jax

import jaxops
from bench import contenders, elementwise, linear
from bench.case import Case
from bench.timing import interleaved
from jaxops.kernels.ffi import library

# By default glibc returns large buffers to the system, and faulting them in again can cost more than the op.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "20000000000",
    "MALLOC_ARENA_MAX": "1",
}
_DTYPES = ["bfloat16", "float16", "float32"]
_ROW = "{:<12} {:<14} {:<9} {:<5} {:>14} {:>14} {:>7} {:>14} {:>7} {}"


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.strip().lower())
    if len(sizes) not in (2, 3) or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected MxKxN or MxN, such as 64x128x256; got {text!r}")
    return tuple(map(int, sizes))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--dtypes", nargs="+", type=str.lower, choices=_DTYPES, default=_DTYPES)
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_shape,
        default=[*linear.SHAPES, *elementwise.SHAPES],
        help="MxKxN for linear, MxN for the elementwise ops",
    )
    parser.add_argument("--seconds", type=float, default=3, help="least time spent timing each row")
    parser.add_argument(
        "--malloc", choices=["keep", "default"], default="keep", help="whether glibc keeps freed memory"
    )
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    return parser.parse_args()


def _measure(case: Case, seconds: float, with_torch: bool) -> float:
    """Prints the case's row, and returns our speed-up over plain JAX."""
    arguments, cotangent = case.inputs()
    runs = {
        "jaxops": contenders.jax_contender(case.ours, arguments, cotangent, **case.keywords()),
        "jax": contenders.jax_contender(case.plain, arguments, cotangent, **case.keywords()),
    }
    note = ""
    if with_torch:
        hopeless = case.group.startswith("linear") and not contenders.torch_can_multiply(case.dtype)
        dtype = "float32" if hopeless else case.dtype
        runs["torch"] = contenders.torch_contender(case, dtype, arguments, cotangent)
        note = "" if dtype == case.dtype else "(PyTorch in float32)"

    for name, run in runs.items():
        contenders.check(case, name, [*arguments, cotangent], run())

    times = interleaved(runs, seconds)
    ratios = {name: timing.median / times["jaxops"].median for name, timing in times.items()}
    report = jaxops.explain(contenders.forward_and_backward)(
        case.ours, arguments, cotangent, **case.keywords()
    )
    ran = "+".join(sorted({row.implementation for row in report.kernels}))
    cells = [str(times["jaxops"])]
    for peer in ("jax", "torch"):
        cells += [str(times[peer]), f"{ratios[peer]:.2f}x"] if peer in times else ["-", "-"]
    print(_ROW.format(case.group, case.size, case.dtype, ran, *cells, note).rstrip(), flush=True)
    return ratios["jax"]


def main() -> None:
    options = _arguments()
    if options.malloc == "keep" and not _KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(
            sys.executable, sys.orig_argv, os.environ | _KEEP_FREED_MEMORY
        )  # glibc reads them at start.
    with_torch = not options.no_torch and importlib.util.find_spec("torch") is not None

    instruction_set = "no native library" if library.why_unavailable() else library.instruction_set()
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}; {os.cpu_count()} {platform.machine()} cores, ",
        end="",
    )
    print(f"{instruction_set}; malloc: {options.malloc}. Medians, with half the interquartile range.")
    print(_ROW.format("op", "size", "dtype", "ran", "jaxops", "plain JAX", "ratio", "PyTorch", "ratio", ""))
    speedups = collections.defaultdict(list)
    for dtype in options.dtypes:
        for case in (
            case
            for shape in options.shapes
            for case in (linear if len(shape) == 3 else elementwise).cases(dtype, shape)
        ):
            speedups[case.group, dtype].append(_measure(case, options.seconds, with_torch))
    for (group, dtype), ratios in speedups.items():
        if len(ratios) > 1:
            print(f"{group} in {dtype}: {statistics.geometric_mean(ratios):.2f}x plain JAX (geometric mean)")


if __name__ == "__main__":
    main()
