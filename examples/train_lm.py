"""Trains a small byte-level transformer in bfloat16 with jaxops, and times it against plain JAX."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
import transformer
from tqdm import tqdm

import jaxops

BATCH, VALIDATIONS, TIMED_STEPS = 32, 6, 15
WINDOW = transformer.CONTEXT + 1
# A tenth of the text is held out, and must have room for a window.
MIN_TEXT_BYTES = 10 * WINDOW


def text_file(path: str) -> bytes:
    try:
        text = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"can't read {path!r}: {error.strerror}") from None
    if len(text) < MIN_TEXT_BYTES:
        raise argparse.ArgumentTypeError(
            f"{path!r} has {len(text)} bytes, and at least {MIN_TEXT_BYTES} are needed"
        )
    return text


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0; got {text!r}")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=text_file,
        metavar="FILE",
        help="read as raw bytes (default: Python's language reference)",
    )
    parser.add_argument(
        "--steps", type=positive_int, default=360, help="training steps (default: %(default)s)"
    )
    return parser.parse_args()


def windows(text: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(len(text) - WINDOW + 1, size=(count, 1))
    return text[starts + np.arange(WINDOW)].astype(np.int32)


def training_step(ops: transformer.PlainOps, optimizer: Any) -> Callable[..., Any]:
    def step(state: Any, batch: jax.Array, number: int) -> Any:
        params, optimizer_state = state
        gradients = jax.grad(transformer.loss, 1)(
            ops, params, batch, jax.random.fold_in(jax.random.key(1), number)
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    return jax.jit(step)


def median_milliseconds(steps: Mapping[str, Callable[..., Any]], *inputs: Any) -> dict[str, float]:
    """Takes turns, so that a busy machine slows both alike. The first round compiles."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + TIMED_STEPS):
        for name, step in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*inputs))
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> None:
    options = arguments()
    text = np.frombuffer(options.text or "\n".join(topics.values()).encode(), np.uint8)
    training, held_out = np.split(text, [len(text) - len(text) // 10])
    rng = np.random.default_rng(0)
    validation = windows(held_out, 4 * BATCH, rng)

    policy = jaxops.get_policy("p=f32,c=bf16,o=f32")
    fused = transformer.FusedOps(policy)
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 8e-3, options.steps // 10, options.steps, 5e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    params = transformer.init(jax.random.key(0))
    state = params, optimizer.init(params)
    step = training_step(fused, optimizer)
    validate = jax.jit(functools.partial(transformer.loss, fused))

    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{size:,} parameters, policy {policy}, {len(text):,} bytes of text")
    for row in jaxops.explain(step)(state, validation[:BATCH], 0).kernels:
        print(f"{row.op}: {row.calls} calls a step on {row.implementation}{row.why and f' ({row.why})'}")

    print(f"step {0:4}: validation loss {validate(params, validation):.3f}", flush=True)
    for done in tqdm(range(1, options.steps + 1), "training", unit="step", leave=False):
        state = jax.block_until_ready(step(state, windows(training, BATCH, rng), done))
        if done % -(-options.steps // VALIDATIONS) == 0 or done == options.steps:
            tqdm.write(f"step {done:4}: validation loss {validate(state[0], validation):.3f}")

    steps = {"jaxops": step, "plain": training_step(transformer.PlainOps(policy), optimizer)}
    ours, plain = median_milliseconds(steps, state, validation[:BATCH], 0).values()
    print(f"step time: jaxops {ours:.1f} ms, plain JAX {plain:.1f} ms ({plain / ours:.2f}x)")


if __name__ == "__main__":
    main()
