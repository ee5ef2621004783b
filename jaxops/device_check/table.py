"""Runs the cases, and prints a row for each op."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxops.device_check import elementwise, products
from jaxops.device_check.case import DTYPES, INTERPRETED, LARGE, Case, Shapes
from jaxops.device_check.outcome import Outcome, outcomes

OPS: dict[str, Callable[[np.dtype, Shapes], Iterator[Case]]] = {
    "linear": products.linear,
    "linear_grad": products.linear_grad,
    "gated_mlp": products.gated_mlp,
    "gated": elementwise.gated,
    "glu": elementwise.glu,
    **{
        name: functools.partial(elementwise.arithmetic, name)
        for name in ("add", "subtract", "multiply", "divide")
    },
    "dropout": elementwise.dropout,
    "concatenate": elementwise.concatenate,
    "stochastic_round": elementwise.stochastic_round,
}
_KERNELS = {"cpu": ["ffi"], "gpu": ["ffi", "pallas_gpu"], "tpu": ["pallas_tpu"]}
_MOST_THREADS = 8  # Most of the time goes to compiling, which threads can share.


def implementations_here(interpret: bool = False) -> list[str]:
    names = ["xla", *_KERNELS.get(jax.default_backend(), []), *["pallas_gpu", "pallas_tpu"] * interpret]
    return list(dict.fromkeys(names))


def _print_row(first: str, cells: Sequence[str]) -> None:
    print(first.ljust(18) + "".join(cell.ljust(24) for cell in cells).rstrip(), flush=True)


def _cell(column: Sequence[Outcome], notes: dict[str, int]) -> str:
    """Numbers the reasons for skipping, in `notes`."""
    counts = collections.Counter(outcome.verdict for outcome in column)
    marks = {notes.setdefault(outcome.why, len(notes) + 1) for outcome in column if outcome.verdict == "skip"}
    text = next(
        (f"{verdict} {counts[verdict]}/{len(column)}" for verdict in ("FAIL", "pass") if counts[verdict]),
        "skip",
    )
    return f"{text} {sorted(marks) or ''}"


@np.errstate(all="ignore")
def report(
    implementations: Sequence[str] | None = None,
    ops: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    *,
    interpret: bool = False,
) -> bool:
    """Whether some case passed and none failed. What is None means all."""
    names = implementations or implementations_here(interpret)
    device = jax.local_devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}{', with Pallas kernels interpreted' * interpret}")
    _print_row("op", names)

    @np.errstate(all="ignore")
    def run(case: Case) -> list[Outcome]:
        return list(outcomes(case, names, interpret))

    notes: dict[str, int] = {}
    totals, failures = collections.Counter[str](), []
    with concurrent.futures.ThreadPoolExecutor(
        1 if interpret else min(os.cpu_count() or 1, _MOST_THREADS)
    ) as pool:
        for op in ops or OPS:
            cases = [
                (f"{op}, {dtype}, {case.description}", pool.submit(run, case))
                for dtype in dtypes or DTYPES
                for case in OPS[op](DTYPES[dtype], INTERPRETED if interpret else LARGE)
            ]
            rows = [future.result() for _, future in cases]
            _print_row(op, [_cell(column, notes) for column in zip(*rows, strict=True)])
            for (label, _), row in zip(cases, rows, strict=True):
                totals.update(outcome.verdict for outcome in row)
                failures += [
                    f"FAIL {name} on {label}: {outcome.why}"
                    for name, outcome in zip(names, row, strict=True)
                    if outcome.verdict == "FAIL"
                ]
    print("", *(f"[{number}] skipped: {why}" for why, number in notes.items()), *failures, sep="\n")
    print(f"{totals['pass']} passed, {totals['FAIL']} failed, {totals['skip']} skipped")
    return bool(totals["pass"]) and not failures
