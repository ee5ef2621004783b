"""Times whole models under `autocast(..., fuse=True)`, beside plain JAX and PyTorch."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxops
from bench import breakdown
from bench.contenders import Contender
from bench.models import MODELS, Loss, Model
from jaxops.tuning.timing import interleaved

OURS = "jaxops, float32 parameters"
# Norm-wise, between two bfloat16 runs. It only has to show that they computed the same thing.
_GRADIENT_TOLERANCE = 0.2
_ROW = "  {:<31} {:>12} {:>7} {:>11} {:>7} {:>9}"


class Step(NamedTuple):
    run: Contender  # It returns the loss, and a tree to compare.
    program: Any
    compile_seconds: float  # With the tracing.


def _to_bfloat16(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x, tree)


def variants(model: Model) -> Iterator[tuple[str, Loss, Any, Any]]:
    """Each one's name, loss, parameters and batch. Ours is first."""
    yield OURS, jaxops.autocast(model.loss, "c=bf16", fuse=True), model.params, model.batch
    half_params, half_batch = _to_bfloat16((model.params, model.batch))
    if model.learning_rate:  # Training needs float32 parameters.
        yield (
            "plain JAX, cast in each step",
            lambda params, batch: model.loss(_to_bfloat16(params), batch),
            model.params,
            half_batch,
        )
    yield "plain JAX, bfloat16 parameters", model.loss, half_params, half_batch
    if jax.default_backend() == "cpu":  # Only there can it be the fastest.
        yield "plain JAX in float32", model.loss, model.params, model.batch


def compiled(model: Model, loss: Loss, params: Any, batch: Any) -> Step:
    jax.clear_caches()
    if model.learning_rate is None:
        start = time.perf_counter()
        gradient = jax.jit(jax.value_and_grad(loss)).lower(params, batch).compile()
        return Step(
            lambda: jax.block_until_ready(gradient(params, batch)), gradient, time.perf_counter() - start
        )

    optimizer = optax.adamw(model.learning_rate)

    def train(state: Any, batch: Array) -> tuple[Array, Any]:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return value, (optax.apply_updates(state[0], updates), moments)

    state, start = (jax.tree.map(jnp.copy, params), optimizer.init(params)), time.perf_counter()
    step = jax.jit(train, donate_argnums=0).lower(state, batch).compile()

    def run() -> tuple[Array, Any]:
        nonlocal state
        value, state = jax.block_until_ready(step(state, batch))
        return value, optax.tree.get(state[1], "mu")  # After one step, a multiple of the gradient.

    return Step(run, step, time.perf_counter() - start)


def _flat(tree: Any) -> np.ndarray:
    leaves = (leaf.detach().cpu() if hasattr(leaf, "detach") else leaf for leaf in jax.tree.leaves(tree))
    return np.concatenate([np.asarray(leaf).astype(np.float32).ravel() for leaf in leaves])


def _check(model: Model, name: str, ours: Sequence[np.ndarray], theirs: Sequence[Any]) -> float:
    """Returns how far the gradients differ."""
    for what, a, b in zip(("loss", "gradient"), ours, map(_flat, theirs), strict=True):
        error = float(np.linalg.norm(a - b) / np.linalg.norm(a))
        if not error <= _GRADIENT_TOLERANCE:
            raise SystemExit(f"{model.name}: the {what} of {name!r} differs from ours by {error:.1e}")
    return error


def measure(
    model: Model, seconds: float, rounds: int, torch_modes: Sequence[str] = (), peak: float | None = None
) -> dict[str, Any]:
    """Prints a row for each variant. Its ratios are to ours, so more than 1 means that we do better."""
    print(
        model.name,
        _ROW.format("variant", "step", "ratio", "temporary", "ratio", "compile"),
        sep="\n",
        flush=True,
    )
    steps = {name: compiled(model, *rest) for name, *rest in variants(model)}
    runs = {name: step.run for name, step in steps.items()}
    if torch_modes and model.torch_loss:
        from bench import torch_steps

        runs.update(torch_steps.steps(model, torch_modes))
    first = list(map(_flat, runs[OURS]()))
    differences = {name: _check(model, name, first, run()) for name, run in runs.items() if name != OURS}
    del first

    times, found = interleaved(runs, seconds, rounds), {}
    sizes = {name: step.program.memory_analysis().temp_size_in_bytes for name, step in steps.items()}
    for name, timing in times.items():
        found[name] = dataclasses.asdict(timing) | {"differs_by": differences.get(name)}
        costs = ["-"] * 3
        if step := steps.get(name):
            found[name] |= {"temporary_bytes": sizes[name], "compile_seconds": step.compile_seconds}
            costs = [
                f"{sizes[name] / 2**20:.0f} MiB",
                f"{sizes[name] / sizes[OURS]:.2f}x",
                f"{step.compile_seconds:.1f} s",
            ]
        print(_ROW.format(name, str(timing), f"{timing.median / times[OURS].median:.2f}x", *costs))

    flops = jaxops.explain(jax.grad(model.loss))(model.params, model.batch).flops - model.masked_flops
    record = {"name": model.name, "variants": found, "flops": flops}
    if peak:
        print(f"  Ours runs at {flops / times[OURS].median / peak:.0%} of the peak.")
    if jax.default_backend() == "cpu":
        record["breakdown"] = breakdown.report(steps[OURS].run, steps[OURS].program.as_text())
    return record


def report(
    name: str, seconds: float, rounds: int, torch_modes: Sequence[str], peak: float | None
) -> dict[str, Any]:
    return measure(MODELS[name](), seconds, rounds, torch_modes, peak)
