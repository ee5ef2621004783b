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


def forward_and_backward(
    fn: Callable[..., jax.Array], arguments: Sequence[Any], cotangent: Any, **keywords: Any
) -> list[Any]:
    out, pullback = jax.vjp(functools.partial(fn, **keywords), *arguments)
    return [out, *pullback(cotangent)]


def jax_contender(
    fn: Callable[..., jax.Array], arguments: Sequence[Any], cotangent: Any, **keywords: Any
) -> Contender:
    step = jax.jit(functools.partial(forward_and_backward, fn))
    return lambda: jax.block_until_ready(step(arguments, cotangent, **keywords))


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


def as_numpy(arrays: Sequence[Any], dtype: Any) -> list[np.ndarray]:
    return [
        np.asarray(array.detach().float() if hasattr(array, "detach") else array).astype(dtype)
        for array in arrays
    ]


def expected(case: Case, inputs: Sequence[np.ndarray], out: np.ndarray) -> Sequence[np.ndarray]:
    """The results at the precision of `inputs`, which end with the cotangent."""
    if case.rate is None:
        with jax.default_matmul_precision("highest"):
            return as_numpy(jax_contender(case.plain, inputs[:-1], inputs[-1])(), out.dtype)
    # The output shows the mask, since no element of x is 0.
    dropped = np.mean(out == 0)
    if abs(dropped - case.rate) > 5 * (case.rate / out.size) ** 0.5:
        raise SystemExit(f"{case.group} {case.size} {case.dtype}: {dropped:.2%} of the elements were dropped")
    return [np.where(out != 0, array / (1 - case.rate), 0) for array in inputs]


def check(case: Case, name: str, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """`inputs` ends with the cotangent."""
    tolerance = _OUR_TOLERANCE[case.dtype] if name == "jaxops" else _PEER_TOLERANCE
    results = as_numpy(results, np.float32)
    wanted = expected(case, as_numpy(inputs, np.float32), results[0])
    for index, (result, exact) in enumerate(zip(results, wanted, strict=True)):
        error = np.linalg.norm(result - exact) / np.linalg.norm(exact)
        if not error <= tolerance:
            raise SystemExit(
                f"{case.group} {case.size} {case.dtype}: {name}'s result {index} is off by {error:.1e}"
            )
