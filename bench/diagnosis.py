"""How often `diagnose` names a planted fault, and what it costs on SmolLM2."""

import argparse
import concurrent.futures
import functools
import importlib
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import corpus
import jax
import llama
import pretrained

import jaxops

SETS = {
    "layers": ["tests.diagnose.planted"],
    "models": ["tests.diagnose.models", "tests.diagnose.frameworks", "tests.nnx.planted"],
    "subtle": ["tests.diagnose.subtle"],
}
TOKENS = 512
_ROW = "{:<18} {:>18} {:>18} {:>18} {:>18}  "


def survey(sets: list[str], pattern: str, seed: int) -> None:
    judge: Any = importlib.import_module("tests.diagnose.survey").Trial
    cases = [case for name in sets for module in SETS[name] for case in importlib.import_module(module).CASES]
    trials = [judge(case, seed) for case in cases if re.search(pattern, str(case))]
    if not trials:
        raise SystemExit(f"no case's name has {pattern!r}")
    for trial in trials:
        print(trial, flush=True)
    for check in judge.CHECKS:
        print(f"{check.replace('_', ' ')}: {sum(getattr(each, check) for each in trials)} of {len(trials)}")
    ratios = [each.error_after / each.twin.error for each in trials]
    print(
        f"error when fixed, over the twin's: median {statistics.median(ratios):.2f}, most {max(ratios):.2f}"
    )


class Cost(NamedTuple):
    first_seconds: float  # With compilation.
    seconds: float
    cpu_seconds: float  # Other work on the machine changes these less.
    peak_mib: float  # Of the whole process.


def _timed(run: Callable[[], str]) -> tuple[float, float, str]:
    start, cpu_start = time.perf_counter(), time.process_time()
    verdict = run()
    return time.perf_counter() - start, time.process_time() - cpu_start, verdict


def _measure(model: str, policy: str | None, repeats: int) -> tuple[Cost, str]:
    folder = pretrained.locate(model)
    config = pretrained.load_config(folder)
    params = pretrained.load_params(folder, config)
    tokens = pretrained.tokenize(folder, config, corpus.PYTHON_REFERENCE[: 20 * TOKENS])[None, : TOKENS + 1]
    loss = functools.partial(llama.loss, config)
    step = jax.jit(jax.value_and_grad(loss))

    def run() -> str:
        if policy:
            return jaxops.diagnose(loss, policy, progress=False)(params, tokens).verdict
        return f"The loss is {jax.block_until_ready(step(params, tokens))[0]:.3f}."

    seconds, cpu_seconds, verdicts = zip(*(_timed(run) for _ in range(1 + repeats)), strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(
        seconds[0], statistics.median(seconds[1:]), statistics.median(cpu_seconds[1:]), peak
    ), verdicts[0]


def cost(model: str, policies: list[str], repeats: int) -> None:
    """Each row has a process of its own, so that the peak memory is its own."""
    print(_ROW.format("", "first call, s", "later calls, s", "their CPU time, s", "peak MiB"))
    costs: list[Cost] = []
    for policy in [None, *policies]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            own, verdict = pool.submit(_measure, model, policy, repeats if policy else 5 * repeats).result()
        costs.append(own)
        cells = (f"{ours:,.1f} ({ours / step:.2f}x)" for ours, step in zip(own, costs[0], strict=True))
        print(_ROW.format(f"diagnose, {policy}" if policy else "a float32 step", *cells), verdict, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    counting = commands.add_parser(
        "survey", help="diagnoses the models with planted faults, and their healthy twins"
    )
    counting.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    counting.add_argument("--pattern", default="", help="runs only the cases whose names have it")
    counting.add_argument("--seed", type=int, default=0, help="draws the weights, the batches and the depths")
    timing = commands.add_parser(
        "cost", help=f"times a diagnosis of 1x{TOKENS} tokens against a float32 step"
    )
    timing.add_argument(
        "--model", default=pretrained.SMOLLM2, help="a Llama's folder, or its name on the hub"
    )
    timing.add_argument("--policies", nargs="+", default=["c=bf16", "c=f16"])
    timing.add_argument("--repeats", type=int, choices=range(1, 10), default=1, help="calls after the first")
    options = vars(parser.parse_args())
    run: Any = {"survey": survey, "cost": cost}[options.pop("command")]
    try:
        run(**options)
    except pretrained.CheckpointError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
