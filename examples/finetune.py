"""Fine-tunes a pretrained Llama on a text file. The model is plain JAX, and one line adds jaxops."""

import argparse
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import corpus
import finetune_options
import jax
import jax.numpy as jnp
import llama
import lora
import numpy as np
import optax
import pretrained
from summary import print_ops
from tqdm import tqdm

import jaxops

VALIDATIONS = 4


def training_step(loss: Callable[..., jax.Array], optimizer: Any) -> Any:
    def step(params: Any, state: Any, *inputs: Any) -> Any:
        return jaxops.optim.apply_gradients(optimizer, jax.grad(loss)(params, *inputs), state, params)

    return jax.jit(step, donate_argnums=(0, 1))


def frozen_weight(weights: str | None, name: str, tensor: np.ndarray) -> Any:
    """A matrix keeps its stored dtype, unless it is a layer's and `weights` names a format."""
    if tensor.ndim == 1:
        return jnp.asarray(tensor, jnp.float32)
    if weights is None or ".layers." not in name:
        return jnp.asarray(tensor)
    return jaxops.quantize_weights({name: tensor.astype(np.float32)}, weights, where=True)[name]


def train(
    options: argparse.Namespace, loss: Callable[..., jax.Array], tokens: np.ndarray, params: Any, *frozen: Any
) -> Any:
    """The loss takes the parameters, anything that is frozen, and a batch."""
    if not options.no_autocast:
        loss = jaxops.autocast(loss, "c=bf16", fuse=True, quantize=options.quantize)

    schedule = optax.cosine_decay_schedule(options.learning_rate, options.steps, alpha=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    step, validate, state = training_step(loss, optimizer), jax.jit(loss), optimizer.init(params)
    training, held_out = corpus.split(tokens)
    batch = functools.partial(corpus.windows, count=options.batch, size=options.length + 1)
    validation = batch(held_out, seed=0)

    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{size:,} parameters, {len(training):,} tokens to train on, {len(held_out):,} held out")
    print_ops(jaxops.explain(step)(params, state, *frozen, validation))
    step = step.lower(params, state, *frozen, validation).compile()
    memory = step.memory_analysis()
    temporary, held = memory.temp_size_in_bytes / 2**20, memory.argument_size_in_bytes / 2**20
    print(
        f"a step of {options.batch}x{options.length} tokens takes {temporary:,.0f} MiB, "
        f"beside {held:,.0f} MiB of parameters and optimizer state"
    )

    def report(number: int) -> None:
        value = float(validate(params, *frozen, validation))
        tqdm.write(f"step {number:4}: validation loss {value:.4f}")
        if not math.isfinite(value):
            cause = f"lower --learning-rate {options.learning_rate:g}" if number else "check the weights"
            raise SystemExit(f"the loss is {value} after {number} steps; {cause}")

    report(0)
    seconds = 0.0
    for number in tqdm(range(1, options.steps + 1), "training", unit="step", leave=False):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, *frozen, batch(training, seed=number)))
        seconds += time.perf_counter() - start
        if number % -(-options.steps // VALIDATIONS) == 0 or number == options.steps:
            report(number)
    print(f"{options.steps * options.batch * options.length / seconds:,.0f} tokens a second")
    return params


def finetune(options: argparse.Namespace) -> None:
    folder = pretrained.locate(options.model)
    config = pretrained.load_config(folder)
    tokens = pretrained.tokenize(folder, config, options.text)
    finetune_options.fit_to_text(options, len(tokens))
    if len(tokens) < (needed := corpus.HELD_OUT_ONE_IN * (options.length + 1)):
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and --length {options.length} needs at least {needed}"
        )
    if not options.output:
        print("the result won't be saved without --output")
    if options.lora:
        frozen = pretrained.load_params(folder, config, functools.partial(frozen_weight, options.weights))
        adapters = lora.init(frozen, options.lora, jax.random.key(0))
        params = lora.adapted(
            train(options, functools.partial(lora.loss, config), tokens, adapters, frozen), frozen
        )
    else:
        params = train(
            options, functools.partial(llama.loss, config), tokens, pretrained.load_params(folder, config)
        )
    if options.output:
        pretrained.save(options.output, params, original=folder, convert=lora.merged)
        print(f"saved to {options.output}")


def main() -> None:
    try:
        finetune(finetune_options.parse(__doc__))
    except pretrained.CheckpointError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
