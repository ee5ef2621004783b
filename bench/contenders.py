"""Turns a case into functions that run it forward and backward, and checks what they return."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bench.case import Case

Contender = Callable[[], Sequence[Any]]

# Norm-wise error allowed against plain JAX in float32. Ours is the accuracy promise.
_OUR_TOLERANCE = {"float32": 2e-5, "float16": 7e-4, "bfloat16": 5e-3}
# Peers round more often. Their bound only has to show that they computed the same thing.
_PEER_TOLERANCE = 0.2
_HOPELESS_GFLOPS = 10


def forward_and_backward(fn: Callable[..., jax.Array], arguments: Sequence[Any], cotangent: Any) -> list[Any]:
    out, pullback = jax.vjp(fn, *arguments)
    return [out, *pullback(cotangent)]


def jax_contender(fn: Callable[..., jax.Array], arguments: Sequence[Any], cotangent: Any) -> Contender:
    step = jax.jit(functools.partial(forward_and_backward, fn))
    return lambda: jax.block_until_ready(step(arguments, cotangent))


def torch_contender(case: Case, dtype: str, arguments: Sequence[Any], cotangent: Any) -> Contender:
    import torch

    *leaves, dout = (
        torch.tensor(np.asarray(a, np.float32)).to(getattr(torch, dtype)) for a in (*arguments, cotangent)
    )
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def step() -> list[Any]:
        out = case.torch(*leaves)
        return [out, *torch.autograd.grad(out, leaves, dout)]

    return step


@functools.cache
def torch_can_multiply(dtype: str) -> bool:
    """Without 16-bit hardware, PyTorch's 16-bit products are so slow that one step would take minutes."""
    import torch

    size = 256
    a = torch.ones(size, size, dtype=getattr(torch, dtype))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times) > _HOPELESS_GFLOPS * 1e9


def check(case: Case, name: str, results: Sequence[Any], expected: Sequence[Any]) -> None:
    tolerance = _OUR_TOLERANCE[case.dtype] if name == "jaxops" else _PEER_TOLERANCE
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        result = np.asarray(result.detach().float() if hasattr(result, "detach") else result, np.float32)
        error = np.linalg.norm(result - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:
            raise SystemExit(
                f"{case.group} {case.size} {case.dtype}: {name}'s result {index} is off by {error:.1e}"
            )
