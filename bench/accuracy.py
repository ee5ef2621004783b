"""Prints the share of results more than 1 ulp from the correctly rounded value, as a Markdown table."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import ml_dtypes
import numpy as np

import jaxops
from bench import contenders, elementwise, linear
from bench.case import Case

_DTYPES = ("bfloat16", "float16")
_SHAPE = (1024, 1024)


def _cases(dtype: str) -> Iterator[Case]:
    yield from elementwise.cases(dtype, _SHAPE)
    yield Case(
        "glu",
        "",
        dtype,
        [(_SHAPE, 1.0)],
        jaxops.glu,
        jax.nn.glu,
        lambda x: elementwise.torch_functional().glu(x),
    )
    yield Case(
        "add-row",
        "",
        dtype,
        [(_SHAPE, 1.0), (_SHAPE[1:], 1.0)],
        jaxops.add,
        jax.numpy.add,
        lambda x, y: x + y,
    )
    yield from linear.cases(dtype, (512, 256, 512))


def _share_off(result: np.ndarray, exact: np.ndarray, dtype: str) -> float:
    info: Any = ml_dtypes.finfo(jax.numpy.dtype(dtype))
    ulp = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    return float(np.mean(~(np.abs(result / ulp - np.rint(exact / ulp)) <= 1)))


def _shares(case: Case, with_torch: bool) -> list[tuple[float, float]]:
    """For each contender: its output's share, and that of its worst gradient."""
    arguments, cotangent = case.inputs()
    runs = [
        contenders.jax_contender(fn, arguments, cotangent, **case.keywords())
        for fn in (case.ours, case.plain)
    ]
    if with_torch:
        runs.append(contenders.torch_contender(case, case.dtype, arguments, cotangent))
    shares = []
    for run in runs:
        results = contenders.as_numpy(run(), np.float64)
        with jax.enable_x64():
            exact = contenders.expected(
                case, contenders.as_numpy([*arguments, cotangent], np.float64), results[0]
            )
        out, *gradients = (_share_off(*pair, case.dtype) for pair in zip(results, exact, strict=True))
        shares.append((out, max(gradients)))
    return shares


def _percent(share: float) -> str:
    return "0" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def main() -> None:
    names = ["jaxops", "plain JAX"] + ["PyTorch"] * (importlib.util.find_spec("torch") is not None)
    print("| Op | dtype |", " | ".join(names), "|")
    print("|---|---|" + "---|" * len(names))
    for cases in zip(*map(_cases, _DTYPES), strict=True):
        for case in cases:
            cells = [
                " / ".join(_percent(share) for share in pair) for pair in _shares(case, "PyTorch" in names)
            ]
            print(f"| {case.group} | {case.dtype} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
