"""One run of the benchmark, in a process whose allocator is already set up."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Callable
from typing import Any

import jax
from tqdm import tqdm

from bench import contenders, contest, limits, results, suites
from jaxops.backends.native import cpu
from jaxops.tuning.case import Case
from jaxops.tuning.device_check import implementations_here
from jaxops.tuning.timing import queued_calls


def _torch_modes(options: argparse.Namespace) -> list[str]:
    if options.no_torch or options.sweep:
        return []
    if not importlib.util.find_spec("torch") or not contenders.torch_device():
        print("PyTorch is left out: it isn't installed for this device.")
        return []
    return ["torch"] if options.quick or options.no_compile else ["torch", "torch.compile"]


def _rules(options: argparse.Namespace) -> contest.Rules:
    backend = jax.default_backend()
    named = implementations_here() if options.sweep or backend != "cpu" else []
    calls = options.calls or queued_calls()
    return contest.Rules(
        options.seconds, options.rounds, calls, options.implementations or named, _torch_modes(options)
    )


def _cases(options: argparse.Namespace) -> list[Case]:
    if options.sweep and not options.shapes:
        return suites.swept(options.ops, options.dtypes)
    shapes = suites.TABLE_SHAPES if jax.default_backend() == "cpu" else suites.ACCELERATOR_SHAPES
    return suites.cases(
        options.ops, options.dtypes, options.shapes or (suites.QUICK_SHAPES if options.quick else shapes)
    )


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].device_kind
    instruction_set = "no native library" if cpu.why_unavailable() else cpu.instruction_set()
    return f"{limits.CORES} {platform.machine()} cores, {instruction_set}"


def _time_ops(options: argparse.Namespace, record: dict[str, Any], save: Callable[[], None]) -> None:
    rules, best = _rules(options), limits.measure(options.dtypes)
    record.update(limits=dataclasses.asdict(best), rules=dataclasses.asdict(rules), rows=[])
    if rules.torch_modes:
        record["torch"] = importlib.metadata.version("torch")
    print(best, results.LEGEND, results.HEADER, sep="\n", flush=True)
    rows = []
    for case in (bar := tqdm(_cases(options), unit="row", leave=False, disable=None)):
        bar.set_description(f"{case.group} {case.size} {case.dtype}")
        rows.append(contest.hold(case, rules, best))
        with tqdm.external_write_mode():
            print(rows[-1], flush=True)
        record["rows"].append(rows[-1].as_json())
        save()
    print(*results.summary(rows), sep="\n", flush=True)


def run(options: argparse.Namespace, malloc: str, earlier: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON file is rewritten after each row, so that a run that is cut short keeps what it had."""
    record: dict[str, Any] = {
        "jax": jax.__version__,
        "platform": jax.default_backend(),
        "hardware": _hardware(),
        "malloc": malloc,
    }

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps([*earlier, record], indent=1) + "\n")

    print("JAX {jax} on {hardware}; malloc: {malloc}.".format(**record))
    if "ops" in options.parts:
        _time_ops(options, record, save)
    if "optimizer" in options.parts:
        from bench import optimizer

        record["optimizer"] = optimizer.report(options.dtypes, options.seconds)
        save()
    if names := [part for part in options.parts if part not in ("ops", "optimizer")]:
        from bench import steps

        peak = limits.measure(["bfloat16"]).flops.get("bfloat16")
        record.update(peak=peak, models={})
        for name in names:
            record["models"][name] = steps.report(
                name, options.seconds, options.rounds, _torch_modes(options), peak
            )
            save()
    return record
