"""Times whole models under `autocast(..., fuse=True)` against the same models cast to bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from jax import Array

import jaxops
from bench.contenders import Contender
from bench.timing import interleaved

Loss = Callable[[Any, Array], Array]

# The stack has the widths of SmolLM2-135M, and the training step the batch of examples/finetune.py.
MLP_LAYERS, MLP_WIDTH, MLP_HIDDEN, MLP_ROWS = 8, 576, 1536, 2048
LLAMA_BATCH, LLAMA_CONTEXT = 4, 128
# Norm-wise, between two bfloat16 runs. It only has to show that they computed the same thing.
_GRADIENT_TOLERANCE = 0.2
_ROW = "{:<22} {:<31} {:>12} {:>7} {:>12} {:>7}"


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    loss: Loss
    params: Any  # In float32.
    batch: Array
    # Without one, a step is the loss and its gradient.
    optimizer: optax.GradientTransformation | None = None


def _to_bfloat16(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x, tree)


def _stack_loss(layers: Sequence[llama.Params], x: Array) -> Array:
    for layer in layers:
        x = x + llama.mlp(layer, x)
    return jnp.square(x.astype(jnp.float32)).mean()


def mlp_stack() -> Model:
    rng = np.random.default_rng(0)

    def normal(rows: int, columns: int, scale: float) -> Array:
        return jnp.asarray(rng.standard_normal((rows, columns), np.float32) * scale)

    layers = [
        {
            "gate_proj": normal(MLP_WIDTH, MLP_HIDDEN, MLP_WIDTH**-0.5),
            "up_proj": normal(MLP_WIDTH, MLP_HIDDEN, MLP_WIDTH**-0.5),
            "down_proj": normal(MLP_HIDDEN, MLP_WIDTH, 0.25 * MLP_HIDDEN**-0.5),
        }
        for _ in range(MLP_LAYERS)
    ]
    name = f"{MLP_LAYERS} MLPs {MLP_ROWS}x{MLP_WIDTH}x{MLP_HIDDEN}"
    return Model(name, _stack_loss, layers, normal(MLP_ROWS, MLP_WIDTH, 1.0))


def smollm2() -> Model:
    """The architecture, with random weights: a step takes as long as with the trained ones."""
    config, (params_key, tokens_key) = llama.Config(), jax.random.split(jax.random.key(0))
    tokens = jax.random.randint(tokens_key, (LLAMA_BATCH, LLAMA_CONTEXT + 1), 0, config.vocab_size)
    name = f"SmolLM2-135M {LLAMA_BATCH}x{LLAMA_CONTEXT}"
    loss = functools.partial(llama.loss, config)
    return Model(name, loss, llama.init(config, params_key), tokens, optax.adamw(1e-5))


def long_context() -> Model:
    """One gradient of a third of its layers, at a length where the scores and the logits dominate."""
    config, (params_key, tokens_key) = llama.Config(num_hidden_layers=10), jax.random.split(jax.random.key(0))
    tokens = jax.random.randint(tokens_key, (1, 2049), 0, config.vocab_size)
    return Model(
        "10 layers, 1x2048", functools.partial(llama.loss, config), llama.init(config, params_key), tokens
    )


MODELS = {"mlps": mlp_stack, "smollm2": smollm2, "long-context": long_context}


def _variants(model: Model) -> Iterator[tuple[str, Loss, Any, Array]]:
    """Each one's name, loss, parameters and batch. Ours is first."""
    yield (
        "jaxops, float32 parameters",
        jaxops.autocast(model.loss, "c=bf16", fuse=True),
        model.params,
        model.batch,
    )
    half_params, half_batch = _to_bfloat16((model.params, model.batch))
    yield (
        "plain JAX, cast in each step",
        lambda params, batch: model.loss(_to_bfloat16(params), batch),
        model.params,
        half_batch,
    )
    yield "plain JAX, bfloat16 parameters", model.loss, half_params, half_batch
    yield "plain JAX in float32", model.loss, model.params, model.batch


def _compiled(model: Model, loss: Loss, params: Any, batch: Array) -> tuple[Contender, int]:
    """A function that takes a step and returns the loss and a tree to compare, and its temporary bytes."""
    optimizer = model.optimizer
    if optimizer is None:
        gradient = jax.jit(jax.value_and_grad(loss)).lower(params, batch).compile()
        return lambda: jax.block_until_ready(gradient(params, batch)), _temporary_bytes(gradient)

    def train(state: Any, batch: Array) -> tuple[Array, Any]:
        value, gradients = jax.value_and_grad(loss)(state[0], batch)
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return value, (optax.apply_updates(state[0], updates), moments)

    state = jax.tree.map(jnp.copy, params), optimizer.init(params)
    step = jax.jit(train, donate_argnums=0).lower(state, batch).compile()

    def run() -> tuple[Array, Any]:
        nonlocal state
        value, state = jax.block_until_ready(step(state, batch))
        return value, optax.tree.get(state[1], "mu")  # After one step, a multiple of the gradient.

    return run, _temporary_bytes(step)


def _temporary_bytes(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def _check(model: Model, name: str, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    for what, *trees in zip(("loss", "gradient"), ours, theirs, strict=True):
        a, b = (jax.tree.map(lambda leaf: leaf.astype(jnp.float32), tree) for tree in trees)
        error = optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(a)
        if not error <= _GRADIENT_TOLERANCE:
            raise SystemExit(f"{model.name}: the {what} of {name!r} differs from ours by {error:.1e}")


def measure(model: Model, seconds: float) -> dict[str, Any]:
    """Prints a row for each variant. Its ratios are to ours, so more than 1 means that we do better."""
    steps, memory = {}, {}
    for name, loss, params, batch in _variants(model):
        steps[name], memory[name] = _compiled(model, loss, params, batch)
    ours, *others = steps
    first = steps[ours]()
    for name in others:
        _check(model, name, first, steps[name]())

    times = interleaved(steps, seconds, rounds=5)
    for name, time in times.items():
        speed, size = time.median / times[ours].median, memory[name] / memory[ours]
        cells = (
            str(time),
            f"{speed:.2f}x",
            f"{memory[name] / 2**20:.0f} MiB",
            f"{size:.2f}x",
        )
        print(_ROW.format(model.name, name, *cells), flush=True)
    return {name: dataclasses.asdict(times[name]) | {"temporary_bytes": memory[name]} for name in steps}


def report(names: Sequence[str], seconds: float) -> dict[str, Any]:
    print(_ROW.format("model", "variant", "step", "ratio", "temporary", "ratio"))
    return {name: measure(MODELS[name](), seconds) for name in names}
