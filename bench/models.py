"""The models whose whole steps are timed."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import llama
import numpy as np
import transformer
from jax import Array
from options import BATCH, WINDOW

from bench.zoo import experts

Loss = Callable[[Any, Any], Any]

# The widths of SmolLM2-135M.
MLP_LAYERS, MLP_WIDTH, MLP_HIDDEN, MLP_ROWS = 8, 576, 1536, 2048


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    loss: Loss
    params: Any  # In float32.
    batch: Any
    # AdamW's. Without one, a step is the loss and its gradient.
    learning_rate: float | None = None
    # The same loss in PyTorch, given a function that may compile its parts.
    torch_loss: Callable[..., Any] | None = None
    masked_flops: int = 0  # The half of attention that a causal mask makes needless.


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


def _in_torch(name: str, *arguments: Any) -> Callable[[Any], Any]:
    """PyTorch is optional, so a twin is imported only when it is timed."""
    return lambda compile_: importlib.import_module(f"bench.zoo.{name}_torch").loss_of(*arguments, compile_)


def llama_model(layers: int, batch: int, length: int, learning_rate: float | None = None) -> Model:
    """SmolLM2-135M has 30 layers. The weights are random: a step takes as long as with the trained ones."""
    config = llama.Config(num_hidden_layers=layers)
    params_key, tokens_key = jax.random.split(jax.random.key(0))
    return Model(
        f"Llama, {layers} layers, {batch}x{length}",
        functools.partial(llama.loss, config),
        llama.init(config, params_key),
        jax.random.randint(tokens_key, (batch, length + 1), 0, config.vocab_size),
        learning_rate,
        _in_torch("llama", config),
        masked_flops=6 * layers * batch * length**2 * config.hidden_size,
    )


def demo_model() -> Model:
    text = np.frombuffer(corpus.PYTHON_REFERENCE.encode(), np.uint8)
    batch = jnp.asarray(corpus.windows(text, BATCH, WINDOW, seed=0))
    return Model("The demo", transformer.loss, transformer.init(jax.random.key(0)), batch, learning_rate=1e-3)


def smollm2() -> Model:
    """A whole training step. On a CPU its batch is small, so that every variant fits in memory at once."""
    return llama_model(30, 4, 128 if jax.default_backend() == "cpu" else 2048, learning_rate=1e-5)


def gpt2_model(layers: int, batch: int, length: int) -> Model:
    from bench.zoo import gpt2

    module, key = gpt2.GPT2(layers), jax.random.key(0)
    tokens = jax.random.randint(key, (batch, length + 1), 0, gpt2.VOCABULARY)
    params = jax.jit(module.init)(key, tokens)
    return Model(
        f"GPT-2, {batch}x{length}",
        module.apply,
        params,
        tokens,
        torch_loss=_in_torch("gpt2", layers),
        masked_flops=6 * layers * batch * length**2 * gpt2.WIDTH,
    )


def _images(shape: tuple[int, ...], classes: int) -> tuple[Array, Array]:
    return jax.random.normal(jax.random.key(1), shape), jax.random.randint(
        jax.random.key(2), shape[:1], 0, classes
    )


def vit_model(layers: int, batch: int, side: int) -> Model:
    import equinox

    from bench.zoo import vit

    params, static = equinox.partition(vit.ViT(layers, side, jax.random.key(0)), equinox.is_array)
    name, images = f"ViT-S, {batch}x{len(params.positions)}", _images((batch, 3, side, side), vit.CLASSES)
    return Model(name, functools.partial(vit.loss, static), params, images, torch_loss=_in_torch("vit"))


def convnet_model(name: str, batch: int, side: int) -> Model:
    from bench.zoo import convnets

    net = getattr(convnets, name.lower().replace("-", ""))
    images = _images((batch, side, side, 3), convnets.CLASSES)
    loss, params = convnets.init(net, images)
    return Model(
        f"{name}, {batch}x{side}x{side}", loss, params, images, torch_loss=_in_torch("convnets", net)
    )


def experts_model(tokens: int, count: int, width: int, hidden: int) -> Model:
    """Its inputs are exact in bfloat16, so that a router's choices differ only by its own rounding."""
    inputs = (
        experts.init(jax.random.key(0), 1, count, width, hidden),
        jax.random.normal(jax.random.key(1), (tokens, width)),
    )
    params, x = jax.tree.map(lambda each: each.astype(jnp.bfloat16).astype(jnp.float32), inputs)
    return Model(
        f"{count} experts, {tokens} tokens", experts.loss, params, x, torch_loss=_in_torch("experts")
    )


MODELS: dict[str, Callable[[], Model]] = {
    "demo": demo_model,
    "mlps": mlp_stack,
    "smollm2": smollm2,
    "long-context": functools.partial(llama_model, 10, 1, 2048),
    "short-context": functools.partial(llama_model, 10, 8, 256),
    "gpt2": functools.partial(gpt2_model, 12, 1, 1024),
    "vit": functools.partial(vit_model, 12, 16, 224),
    "resnet": functools.partial(convnet_model, "ResNet-14", 64, 32),
    "resnet50": functools.partial(convnet_model, "ResNet-50", 8, 224),
    "mobilenet": functools.partial(convnet_model, "MobileNet", 16, 224),
    "unet": functools.partial(convnet_model, "UNet", 4, 64),
    "experts": functools.partial(experts_model, 2048, 32, 576, 384),
}
