"""The demo's whole training step, and the time to trace and compile it, against plain JAX."""

import argparse
import dataclasses
import functools
import importlib
import itertools
import time
from typing import Any

import jax
import numpy as np
import optax

import jaxops
from bench.results import OURS, PLAIN
from jaxops.tune.timing import Timing, interleaved

_POLICY = "p=f32,c=bf16,o=f32"
# The two draw different dropout masks. Unrelated gradients would differ by 1.4.
_GRADIENT_TOLERANCE = 0.5
_LINE = "{:<32} {:>14} {:>14} {:>7}"


def _prepare(step: Any, *inputs: Any) -> tuple[Any, dict[str, float]]:
    jax.clear_caches()
    start = time.perf_counter()
    lowered = step.lower(*inputs)
    traced = time.perf_counter()
    compiled = lowered.compile()
    end = time.perf_counter()
    return compiled, {
        "trace and lower": traced - start,
        "compile": end - traced,
        "trace, lower and compile": end - start,
    }


def _check(ours: Any, plain: Any) -> None:
    a, b = (optax.tree.get(state, "mu") for _, state in (ours, plain))  # A multiple of the gradient.
    error = optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b)
    if not error <= _GRADIENT_TOLERANCE:
        raise SystemExit(f"the demo's gradient differs from plain JAX's by {error:.1e}")


def _measure(
    train_lm: Any, seconds: float, compilations: int
) -> tuple[dict[str, dict[str, Timing]], dict[str, int]]:
    policy, transformer = jaxops.get_policy(_POLICY), train_lm.transformer
    optimizer = train_lm.make_optimizer(argparse.Namespace(steps=100, policy=policy))
    params = jax.jit(transformer.init)(jax.random.key(0))
    text = np.frombuffer(train_lm.corpus.PYTHON_REFERENCE.encode(), np.uint8)
    inputs = (params, jax.jit(optimizer.init)(params)), train_lm.windows(text, train_lm.BATCH, seed=0), 1

    ops = {OURS: transformer.FusedOps(policy), PLAIN: transformer.PlainOps(policy)}
    steps, samples = {}, {name: list[dict[str, float]]() for name in ops}
    for _, name in itertools.product(range(compilations), ops):
        steps[name], phases = _prepare(train_lm.training_step(ops[name], optimizer, None), *inputs)
        samples[name].append(phases)

    def run(name: str) -> Any:
        return jax.block_until_ready(steps[name](*inputs))

    _check(run(OURS), run(PLAIN))
    timings = {"step": interleaved({name: functools.partial(run, name) for name in ops}, seconds)}
    for phase in phases:
        timings[phase] = {name: Timing.of([sample[phase] for sample in samples[name]]) for name in ops}
    return timings, {name: step.memory_analysis().temp_size_in_bytes for name, step in steps.items()}


def report(seconds: float, compilations: int) -> dict[str, Any]:
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        timings, memory = _measure(importlib.import_module("train_lm"), seconds, compilations)
    print(_LINE.format(f"demo, {_POLICY}", "jaxops", "plain JAX", "ratio"))
    for phase, pair in timings.items():
        print(
            _LINE.format(
                phase, str(pair[OURS]), str(pair[PLAIN]), f"{pair[PLAIN].median / pair[OURS].median:.2f}x"
            )
        )
    sizes = (f"{size / 2**20:.0f} MiB" for size in memory.values())
    print(_LINE.format("temporary memory", *sizes, f"{memory[PLAIN] / memory[OURS]:.2f}x"), flush=True)
    as_json = {
        phase: {name: dataclasses.asdict(timing) for name, timing in pair.items()}
        for phase, pair in timings.items()
    }
    return as_json | {"temporary_bytes": memory}
