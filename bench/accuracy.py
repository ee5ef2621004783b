"""Prints the share of results more than 1 ulp from the correctly rounded value, as a Markdown table."""

import importlib.util
from typing import Any

import jax
import ml_dtypes
import numpy as np

from bench import checking, contenders, suites
from jaxops.tuning.case import Case

_DTYPES = ("bfloat16", "float16")
_OPS = ("swiglu", "geglu", "multiply-row", "dropout", "glu", "add-row", "linear+gelu")


def _cases(dtype: str) -> list[Case]:
    return suites.cases(_OPS, [dtype], [(1024, 1024), (512, 256, 512)])


def _share_off(result: np.ndarray, exact: np.ndarray, dtype: str) -> float:
    info: Any = ml_dtypes.finfo(jax.numpy.dtype(dtype))
    ulp = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    return float(np.mean(~(np.abs(result / ulp - np.rint(exact / ulp)) <= 1)))


def _shares(case: Case, with_torch: bool) -> list[tuple[float, float]]:
    """For each contender: its output's share, and that of its worst gradient."""
    inputs = case.inputs()
    entrants = [contenders.jax_entrant(case, fn, inputs) for fn in (case.ours, case.plain)]
    if with_torch:
        entrants.append(contenders.torch_entrant(case, inputs, case.dtype))
    shares = []
    for entrant in entrants:
        arrays = checking.as_jax(entrant.run())
        with jax.enable_x64():
            exact = jax.device_get(checking.expected(case, "float64", inputs, arrays[0]))
        results = [np.asarray(array).astype(np.float64) for array in arrays]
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
