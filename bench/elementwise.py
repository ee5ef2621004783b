"""The gated activations, arithmetic with a broadcast, and dropout."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from bench.case import Case

SHAPES = [(4096, 4096)]
RATE = 0.1


def torch_functional() -> Any:
    import torch

    return torch.nn.functional


def _plain_dropout(x: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x / (1 - RATE), 0)


def cases(dtype: str, shape: Sequence[int]) -> Iterator[Case]:
    rows, cols = shape
    size, matrix = f"{rows}x{cols}", ((rows, cols), 1.0)
    yield Case(
        "swiglu",
        size,
        dtype,
        [matrix] * 2,
        jaxops.swiglu,
        lambda gate, up: jax.nn.silu(gate) * up,
        lambda gate, up: torch_functional().silu(gate) * up,
    )
    yield Case(
        "geglu",
        size,
        dtype,
        [matrix] * 2,
        jaxops.geglu,
        lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
        lambda gate, up: torch_functional().gelu(gate) * up,
    )
    yield Case(
        "multiply-row",
        size,
        dtype,
        [matrix, ((cols,), 1.0)],
        jaxops.multiply,
        jnp.multiply,
        lambda x, y: x * y,
    )
    yield Case(
        "dropout",
        size,
        dtype,
        [matrix],
        lambda x, key: jaxops.dropout(x, RATE, key=key),
        _plain_dropout,
        lambda x: torch_functional().dropout(x, RATE),
        rate=RATE,
    )
