"""linear + gelu."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

import jaxops
from bench.case import Case

SHAPES = [(2048, 768, 3072), (8192, 128, 512), (64, 4096, 4096), (1000, 333, 777)]


def _plain(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w + bias, approximate=False)


def _torch(x: Any, w: Any, bias: Any) -> Any:
    import torch

    return torch.nn.functional.gelu(torch.addmm(bias, x, w))


def cases(dtype: str, shape: Sequence[int]) -> Iterator[Case]:
    m, k, n = shape
    arguments = [((m, k), 1.0), ((k, n), k**-0.5), ((n,), 0.1)]
    ours = functools.partial(jaxops.linear, activation="gelu")
    yield Case("linear+gelu", f"{m}x{k}x{n}", dtype, arguments, ours, _plain, _torch)
