"""Trains a small byte-level Llama from scratch in bfloat16, and with every dense layer in int8 or fp8."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import corpus
import jax
import llama
import numpy as np
import optax
from arguments import count

import jaxops
from jaxops.__main__ import output_file

CONFIG = llama.Config(256, 128, 384, 3, 4, 4, 32, tie_word_embeddings=False)
FORMATS = ("bfloat16", "int8", "fp8")
_BATCH, _WINDOW, _VALIDATION_BATCHES, _VALIDATIONS = 16, 65, 24, 20


def curves(name: str, steps: int, seeds: int) -> np.ndarray:
    """The validation loss, by seed and then by time. The formats share their weights and batches."""
    recipe = None if name == "bfloat16" else jaxops.Recipe(name, name, name, least_side=0)
    loss = jaxops.autocast(functools.partial(llama.loss, CONFIG), "c=bf16", fuse=True, quantize=recipe)
    schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps, 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    training, held_out = corpus.split(np.frombuffer(corpus.PYTHON_REFERENCE.encode(), np.uint8))
    validation = np.stack(
        [corpus.windows(held_out, _BATCH, _WINDOW, seed) for seed in range(_VALIDATION_BATCHES)]
    )

    @jax.jit
    def step(params: Any, state: Any, batch: np.ndarray) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    validate = jax.jit(lambda params: jax.lax.map(lambda batch: loss(params, batch), validation).mean())

    def train(seed: int) -> list[float]:
        params, losses = llama.init(CONFIG, jax.random.key(seed)), []
        state = optimizer.init(params)
        for numbers in np.array_split(np.arange(steps), min(_VALIDATIONS, steps)):
            for number in numbers.tolist():
                params, state = step(
                    params, state, corpus.windows(training, _BATCH, _WINDOW, seed * steps + number)
                )
            losses.append(float(validate(params)))
        return losses

    return np.array([train(seed) for seed in range(seeds)])


def _draw(found: dict[str, np.ndarray], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    from bench import plot

    figure, handles = Figure((9, 3.6), layout="constrained"), {}
    whole, gap = figure.subplots(1, 2, sharex=True)
    for name, losses in found.items():
        at = np.linspace(0, steps, losses.shape[1] + 1)[1:]
        (handles[name],) = whole.plot(at, losses.mean(0), label=name)
        excess, color = 100 * (losses / found["bfloat16"] - 1), handles[name].get_color()
        gap.plot(at, excess.mean(0), color=color)
        gap.fill_between(at, excess.min(0), excess.max(0), color=color, alpha=0.2, linewidth=0)
    whole.set(xlabel="step", title="Validation loss, mean of the seeds")
    gap.set(xlabel="step", title="Percent above bfloat16, with the seeds' range")
    plot.save(figure, handles, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.curves", description=__doc__)
    parser.add_argument("--steps", type=count, default=1000)
    parser.add_argument("--seeds", type=count, default=3)
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="needs matplotlib")
    options, found = parser.parse_args(arguments), {}
    for name in FORMATS:
        found[name] = curves(name, options.steps, options.seeds)
        last = found[name][:, -1]
        excess = last.mean() / found["bfloat16"][:, -1].mean() - 1
        print(f"{name:<9} {last.mean():.4f} {excess:+.2%}  by seed: {last.round(4)}", flush=True)
    if options.plot:
        _draw(found, options.steps, options.plot)


if __name__ == "__main__":
    main()
