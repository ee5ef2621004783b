"""The activations as users write them, for the specs."""

import functools
from collections.abc import Callable

import jax

PLAIN_ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "squared_relu": lambda z: jax.nn.relu(z) ** 2,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}
