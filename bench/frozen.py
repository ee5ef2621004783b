"""One gradient of a Llama's adapters on frozen weights in bfloat16, int8 and NF4: its memory and its time."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llama
import lora

import jaxops
from bench.h100 import card, roofline
from jaxops.tuning.timing import interleaved

_RANK = 16
LLAMA_3_8B = llama.Config(128256, 4096, 14336, 32, 32, 8, 128, tie_word_embeddings=False)
LLAMA_3_1B = llama.Config(128256, 2048, 8192, 16, 32, 8, 64)
# Each model's sizes and tokens, and whether its layers are checkpointed.
_COMPILED = {"Llama 3.2 1B": (LLAMA_3_1B, 256, False), "Llama 3 8B": (LLAMA_3_8B, 1024, True)}
_FORMATS = ("bfloat16", "int8", "nf4")


def _loss(
    config: llama.Config, is_checkpointed: bool, adapters: Any, frozen: Any, tokens: jax.Array
) -> jax.Array:
    def block(x: jax.Array, layer: Any, adapter: Any) -> jax.Array:
        (layer,) = lora.adapted([adapter], {"layers": [layer]})["layers"]
        x = x + llama.attention(
            config, layer["self_attn"], llama.rms_norm(config, layer["input_layernorm"], x)
        )
        return x + llama.mlp(layer["mlp"], llama.rms_norm(config, layer["post_attention_layernorm"], x))

    x = frozen["embed_tokens"][tokens[:, :-1]].astype(jnp.float32)
    for pair in zip(frozen["layers"], adapters, strict=True):
        x = (jax.checkpoint(block) if is_checkpointed else block)(x, *pair)
    head = frozen["embed_tokens"].T if config.tie_word_embeddings else frozen["lm_head"]
    log_probabilities = jax.nn.log_softmax(llama.rms_norm(config, frozen["norm"], x) @ head)
    return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()


def inputs(config: llama.Config, length: int, format: str) -> tuple[Any, Any, jax.Array]:
    params = llama.init(config, jax.random.key(0))
    frozen = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim == 2 else x, params)
    frozen = frozen if format == "bfloat16" else jaxops.quantize_weights(frozen, format)
    tokens = jax.random.randint(jax.random.key(1), (1, length + 1), 0, config.vocab_size)
    return lora.init(params, _RANK, jax.random.key(2)), frozen, tokens


def step(config: llama.Config, is_checkpointed: bool) -> Callable[..., Any]:
    return jax.value_and_grad(
        jaxops.autocast(functools.partial(_loss, config, is_checkpointed), "c=bf16", fuse=True)
    )


def compiled(config: llama.Config, length: int, is_checkpointed: bool, format: str, for_h100: bool) -> Any:
    shapes = jax.eval_shape(functools.partial(inputs, config, length, format))
    if not for_h100:
        return jax.jit(step(config, is_checkpointed)).lower(*shapes).compile()
    mesh = jax.sharding.Mesh(card.devices(1), ("card",))
    jitted = jax.jit(step(config, is_checkpointed), in_shardings=jax.NamedSharding(mesh, jax.P()))
    with card.with_cudnn(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.trace(*shapes).lower(lowering_platforms=("cuda",)).compile(card.OPTIONS)


def mebibytes(program: Any) -> tuple[float, float]:
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes / 2**20, memory.temp_size_in_bytes / 2**20


def time_steps(config: llama.Config, length: int, seconds: float) -> None:
    def run(arguments: Any) -> Callable[[], Any]:
        program = jax.jit(step(config, False)).lower(*arguments).compile()
        return lambda: jax.block_until_ready(program(*arguments))

    times = interleaved({format: run(inputs(config, length, format)) for format in _FORMATS}, seconds)
    for format, timing in times.items():
        print(f"1x{length} in {format:<9} {timing}, {times['bfloat16'].median / timing.median:.2f}x")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.frozen", description=__doc__)
    parser.add_argument("--h100", action="store_true", help="compile for an H100, and estimate the times")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args(arguments)
    for name, (config, length, is_checkpointed) in _COMPILED.items():
        for format in _FORMATS:
            program = compiled(config, length, is_checkpointed, format, options.h100)
            estimate = (
                f", {roofline.Program(program.as_text()).cost().seconds * 1e3:.1f} ms" if options.h100 else ""
            )
            held, temporary = mebibytes(program)
            print(f"{name}, 1x{length}, {format}: {held:,.0f} + {temporary:,.0f} MiB{estimate}", flush=True)
    if not options.h100:
        time_steps(dataclasses.replace(llama.Config(), num_hidden_layers=10), 2048, options.seconds)


if __name__ == "__main__":
    main()
