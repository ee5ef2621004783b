"""Times int8 on a CPU: single matmuls beside XLA's and PyTorch's, and whole steps beside our bfloat16."""

import argparse
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from jax import lax

import jaxops
from bench import breakdown, limits
from jaxops.tuning.timing import interleaved

_SHAPES = [(2048, 576, 1536), (2048, 1536, 4096), (2048, 2048, 2048)]
_SMOLLM2 = llama.Config()
_MODELS = {
    "smollm2": _SMOLLM2,
    "wide-llama": dataclasses.replace(
        _SMOLLM2,
        vocab_size=32000,
        hidden_size=1536,
        intermediate_size=4096,
        num_hidden_layers=4,
        num_attention_heads=12,
        num_key_value_heads=4,
        head_dim=128,
    ),
}


def _waiting(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arguments))


def _layer(quantize: str | None, x: Any, w: Any, dout: Any) -> Any:
    out, pull_back = jax.vjp(functools.partial(jaxops.linear, policy="c=bf16", quantize=quantize), x, w)
    return out, pull_back(dout)


def time_layer(m: int, k: int, n: int, seconds: float, peaks: dict[str, float]) -> None:
    """Ours is a layer's three matmuls, with all their rounding. The rivals are given int8, and keep int32."""
    rng = np.random.default_rng(0)
    x, dout = (jnp.asarray(rng.standard_normal(shape), jnp.bfloat16) for shape in ((m, k), (m, n)))
    w = jnp.asarray(rng.standard_normal((k, n)), jnp.float32)
    a, b = (rng.integers(-127, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    runs = {
        "jaxops bfloat16": _waiting(jax.jit(functools.partial(_layer, None)), x, w, dout),
        "jaxops int8": _waiting(jax.jit(functools.partial(_layer, "int8")), x, w, dout),
        "XLA int8": _waiting(
            jax.jit(functools.partial(lax.dot, preferred_element_type=np.int32)), *jax.device_put((a, b))
        ),
    }
    if importlib.util.find_spec("torch"):
        import torch

        runs["torch._int_mm"] = functools.partial(torch._int_mm, torch.from_numpy(a), torch.from_numpy(b))
    print(f"{m}x{k}x{n}")
    for name, timing in interleaved(runs, seconds).items():
        rate = (6 if name.startswith("jaxops") else 2) * m * k * n / timing.median
        peak = peaks.get("bfloat16" if "bfloat16" in name else "int8")
        print(
            f"  {name:<16} {rate / 1e9:6,.0f} Gop/s" + (f", {rate / peak:.0%} of its peak" if peak else ""),
            flush=True,
        )


def time_step(name: str, config: llama.Config, length: int, seconds: float) -> None:
    params = llama.init(config, jax.random.key(0))
    inputs = params, jax.random.randint(jax.random.key(1), (1, length + 1), 0, config.vocab_size)
    losses = (
        jaxops.autocast(functools.partial(llama.loss, config), "c=bf16", fuse=True, quantize=each)
        for each in (None, "int8")
    )
    programs: list[Any] = [jax.jit(jax.value_and_grad(loss)).lower(*inputs).compile() for loss in losses]
    runs = [_waiting(program, *inputs) for program in programs]
    np.testing.assert_allclose(runs[1]()[0], runs[0]()[0], rtol=0.01)
    half, ours = interleaved(dict(enumerate(runs)), seconds).values()
    memory = " / ".join(
        f"{each.memory_analysis().temp_size_in_bytes / 2**20:,.0f}" for each in programs[::-1]
    )
    print(
        f"{name}, 1x{length}: int8 {ours}, {half.median / ours.median:.2f}x bfloat16; temporary MiB {memory}"
    )
    breakdown.report(runs[1], programs[1].as_text())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.eight_bits", description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", type=str.lower, choices=["matmuls", *_MODELS], default=["matmuls", *_MODELS]
    )
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args(arguments)
    if "matmuls" in options.parts:
        best = limits.measure(["bfloat16", "int8"])
        print(best)
        for shape in _SHAPES:
            time_layer(*shape, options.seconds, best.flops)
    for name in (name for name in _MODELS if name in options.parts):
        time_step(name, _MODELS[name], 2048, options.seconds)


if __name__ == "__main__":
    main()
