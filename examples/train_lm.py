"""Adds jaxops to a small transformer in one line, compares its step with plain JAX's, and trains it."""

import argparse
import zlib
from collections.abc import Callable
from typing import Any

import checkpoint
import cluster
import corpus
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer
from options import BATCH, WINDOW, parse
from summary import print_costs, print_ops
from tqdm import tqdm

import jaxops

VALIDATIONS = 6
Loss = Callable[[transformer.Params, jax.Array], jax.Array]


def windows(text: np.ndarray, count: int, seed: int) -> jax.Array:
    return jax.device_put(corpus.windows(text, count, WINDOW, seed), jax.P("data"))


def make_optimizer(options: argparse.Namespace) -> Any:
    schedule = optax.warmup_cosine_decay_schedule(5e-4, 4e-3, options.steps // 10, options.steps, 2e-4)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
    # Only float16's range is narrow enough for gradients to underflow.
    scales = jnp.float16 in (options.policy.compute_dtype, options.policy.param_dtype)
    return jaxops.optim.mixed_precision(adamw, loss_scale=jaxops.DynamicLossScale() if scales else None)


def training_step(loss: Loss, optimizer: Any, overflow_at: int | None) -> Any:
    def step(state: Any, batch: jax.Array, number: int) -> Any:
        params, optimizer_state = state

        def scaled_loss(params: transformer.Params) -> jax.Array:
            overflow = jnp.where(number == (overflow_at or -1), jnp.inf, 1)
            return optimizer_state.loss_scale.scale(loss(params, batch)) * overflow

        return jaxops.optim.apply_gradients(optimizer, jax.grad(scaled_loss)(params), optimizer_state, params)

    return jax.jit(step)


def plain_losses(policy: jaxops.Policy) -> dict[str, Loss]:
    """The same model without jaxops: in float32, and with its parameters cast to the compute dtype."""

    def cast_to(dtype: Any) -> Loss:
        return lambda params, batch: transformer.loss(jax.tree.map(lambda p: p.astype(dtype), params), batch)

    return {f"plain JAX, {jnp.dtype(dtype)}": cast_to(dtype) for dtype in (jnp.float32, policy.compute_dtype)}


def train(options: argparse.Namespace) -> None:
    text = np.frombuffer(options.text or corpus.PYTHON_REFERENCE.encode(), np.uint8)
    training, held_out = corpus.split(text)
    validation, sample = windows(held_out, 4 * BATCH, seed=0), windows(training, BATCH, seed=0)

    compute = f"c={jnp.dtype(options.policy.compute_dtype)}"
    loss = jaxops.autocast(transformer.loss, compute, fuse=True)

    optimizer = make_optimizer(options)
    step, validate = training_step(loss, optimizer, options.inject_overflow), jax.jit(loss)

    @jax.jit
    def initial_state() -> Any:
        params = options.policy.cast_to_param(transformer.init(jax.random.key(0)))
        return params, optimizer.init(params)

    done, state = 0, initial_state()
    run = f"--policy {options.policy} --steps {options.steps} and text CRC {zlib.crc32(text.data):x}"
    if options.checkpoint and options.checkpoint.exists():
        done, state = checkpoint.restore(options.checkpoint, run, state)
        state = jax.device_put(state, jax.P())
        print(f"resuming after step {done}")

    size = sum(leaf.size for leaf in jax.tree.leaves(state[0]))
    print(f"examples/transformer.py is plain JAX: {size:,} parameters, on {options.devices} device(s).")
    print(f'The one line:  loss = jaxops.autocast(loss, "{compute}", fuse=True)\n')
    print_ops(jaxops.explain(step)(state, sample, 0))
    if not options.no_timing:
        plain = plain_losses(options.policy)
        rivals = {
            name: training_step(each, optimizer, options.inject_overflow) for name, each in plain.items()
        }
        print_costs(step, rivals, state, sample, 0)

    def report(number: int) -> None:
        params, optimizer_state = state
        scaling = (
            f"loss scale {float(optimizer_state.loss_scale.loss_scale):g}, {optimizer_state.skipped} skipped"
        )
        tqdm.write(f"step {number:4}: validation loss {float(validate(params, validation)):.4f} ({scaling})")

    report(done)
    last, leads = min(options.steps, options.stop_after or options.steps), jax.process_index() == 0
    for number in tqdm(range(done + 1, last + 1), "training", unit="step", leave=False, disable=not leads):
        state = jax.block_until_ready(step(state, windows(training, BATCH, seed=number), number))
        if number % -(-options.steps // VALIDATIONS) == 0 or number == last:
            report(number)
            if options.checkpoint and leads:
                checkpoint.save(options.checkpoint, run, number, state)


def main() -> None:
    options = parse(__doc__)
    if options.processes > 1 and not options.worker:
        raise SystemExit(cluster.launch(options.processes))
    with jax.set_mesh(cluster.join(options)):
        train(options)


if __name__ == "__main__":
    main()
