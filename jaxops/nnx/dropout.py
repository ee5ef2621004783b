"""Flax NNX's dropout layer, on our op."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxops.base import validate
from jaxops.ops import layers
from jaxops.ops.dropout import dropout
from jaxops.ops.dropout.arguments import checked_rate


class Dropout(nnx.Dropout):
    """`nnx.Dropout` on `jaxops.dropout`. It takes the same keys, and draws other masks from them.

    Args:
        rate: The probability of dropping an element.
        implementation: As in `jaxops.dropout`.
        **options: Those of `nnx.Dropout`: `broadcast_dims`, `deterministic`, `rng_collection` and `rngs`.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> layer = jaxops.nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> layer.eval()
        >>> layer(jnp.ones(3))
        Array([1., 1., 1.], dtype=float32)
    """

    def __init__(self, rate: float, *, implementation: str | None = None, **options: Any) -> None:
        checked_rate(rate)
        self.implementation = layers.checked_implementation(implementation)
        super().__init__(rate, **options)

    def __call__(self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None) -> Array:
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError("Dropout needs `deterministic`, in its call, constructor or view; got None")
        if validate.flag("deterministic", deterministic) or self.rate == 0:
            return inputs
        if self.rate == 1:
            return jnp.zeros_like(inputs)
        source = self.rngs if rngs is None else rngs
        if source is None:
            raise ValueError("Dropout needs `rngs`, in its call or constructor, to train; got None")
        stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        return dropout(
            inputs,
            self.rate,
            key=stream() if isinstance(stream, nnx.RngStream) else stream,
            broadcast_dims=self.broadcast_dims,
            implementation=self.implementation,
        )
