"""Compiles whole steps for an H100, with no card, and reports their temporary memory and bytes moved.

It needs JAX's CUDA plugin and ptxas: pip install "jax[cuda13-local]" nvidia-cuda-nvcc
"""

import argparse
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
from jax import Array, lax
from jax.experimental import topologies

import jaxops

Loss = Callable[[Any, Any], Array]

_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\w*\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
# They name memory, and move none.
_FREE = ("bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple")
_ROW = "{:<44} {:<22} {:>9} {:>7} {:>14} {:>7}"


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    loss: Loss
    params: Any  # Shapes, in float32.
    batch: jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Cost:
    moved: float
    temporary: int


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _mean_square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def gated_mlps(residual: bool) -> Model:
    def loss(layers: Any, x: Array) -> Array:
        for layer in layers:
            x = x + llama.mlp(layer, x) if residual else llama.mlp(layer, x)
        return _mean_square(x)

    layer = {
        "gate_proj": _floats(1024, 2816),
        "up_proj": _floats(1024, 2816),
        "down_proj": _floats(2816, 1024),
    }
    return Model(
        f"3 {'residual ' * residual}gated MLPs, 32768x1024x2816", loss, [layer] * 3, _floats(32768, 1024)
    )


def residual_blocks() -> Model:
    def normalised_convolution(x: Array, kernel: Array, scale: Array, bias: Array) -> Array:
        layouts = "NHWC", "HWIO", "NHWC"
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts).astype(jnp.float32)
        return ((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5) * scale + bias).astype(x.dtype)

    def loss(blocks: Any, x: Array) -> Array:
        for first, second in blocks:
            x = jax.nn.relu(
                x + normalised_convolution(jax.nn.relu(normalised_convolution(x, *first)), *second)
            )
        return _mean_square(x)

    layer = _floats(3, 3, 64, 64), _floats(64), _floats(64)
    return Model("4 residual blocks, 128x56x56x64", loss, [(layer, layer)] * 4, _floats(128, 56, 56, 64))


def smollm2(layers: int = 8) -> Model:
    config = llama.Config(num_hidden_layers=layers)
    params = jax.eval_shape(lambda: llama.init(config, jax.random.key(0)))
    tokens = jax.ShapeDtypeStruct((8, 2049), jnp.int32)
    return Model(
        f"{layers} layers of SmolLM2, 8x2048 tokens", functools.partial(llama.loss, config), params, tokens
    )


MODELS: dict[str, Callable[[], Model]] = {
    "mlps": functools.partial(gated_mlps, False),
    "residual-mlps": functools.partial(gated_mlps, True),
    "blocks": residual_blocks,
    "smollm2": smollm2,
}


@functools.cache
def device() -> Any:
    description = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[
        0
    ]


def _bytes(types: str) -> int:
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, sizes.split(","))))
        for _, bits, sizes in _ARRAY.findall(types)
    )


def bytes_moved(hlo: str) -> float:
    """What each fusion, library call and copy of an optimised program reads and writes. NaN if it loops."""
    sizes, total = {}, 0
    for line in hlo[hlo.index("\nENTRY") :].partition("\n}")[0].splitlines():
        if match := _INSTRUCTION.match(line):
            name, types, opcode, operands = match.groups()
            sizes[name] = _bytes(types)
            if opcode == "while":
                return math.nan
            if opcode not in _FREE:
                total += sizes[name] + sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
    return total


def compiled(loss: Loss, model: Model) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device())
    inputs = jax.tree.map(lambda each: each.update(sharding=sharding), (model.params, model.batch))
    lowered = jax.jit(jax.value_and_grad(loss)).trace(*inputs).lower(lowering_platforms=("cuda",))
    # With no card to tune on, XLA's own product kernels would be guesses. This sends products to cuBLAS.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def cost(loss: Loss, model: Model) -> Cost:
    program = compiled(loss, model)
    return Cost(bytes_moved(program.as_text()), program.memory_analysis().temp_size_in_bytes)


def variants(model: Model) -> dict[str, Loss]:
    """Plain JAX is first."""
    to_bfloat16 = jaxops.get_policy("bf16").cast_to_compute
    return {
        "plain JAX in bfloat16": lambda *inputs: model.loss(*to_bfloat16(inputs)),
        "autocast": jaxops.autocast(model.loss, "c=bf16"),
        "autocast, fuse=True": jaxops.autocast(model.loss, "c=bf16", fuse=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.h100", description=__doc__)
    parser.add_argument("--models", nargs="+", type=str.lower, choices=list(MODELS), default=list(MODELS))
    names = parser.parse_args().models
    jax.config.update("jax_platforms", "cpu")
    try:
        device()
    except RuntimeError as error:
        parser.error(
            f'{error}\nIt needs JAX\'s CUDA plugin: pip install "jax[cuda13-local]" nvidia-cuda-nvcc'
        )
    print(f"JAX {jax.__version__}. Each step is compiled for an H100, and not run. Ratios are to plain JAX.")
    print(_ROW.format("model", "variant", "moved MB", "ratio", "temporary MiB", "ratio"))
    for model in (MODELS[name]() for name in names):
        costs: dict[str, Cost] = {}
        for name, loss in variants(model).items():
            this = costs[name] = cost(loss, model)
            plain = next(iter(costs.values()))
            moved = f"{this.moved / 1e6:.0f}", f"{this.moved / plain.moved:.2f}x"
            temporary = f"{this.temporary / 2**20:.0f}", f"{this.temporary / plain.temporary:.2f}x"
            cells = *(("-", "-") if math.isnan(this.moved) else moved), *temporary
            print(_ROW.format(model.name, name, *cells), flush=True)


if __name__ == "__main__":
    main()
