"""What a benchmark consists of."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

# Larger arrays repeat this many random values. It is prime, so that their rows still differ.
_MOST_DRAWS = 1048583


@dataclasses.dataclass(frozen=True)
class Case:
    """One function, written three ways. Each is timed forward plus backward, for all its arguments."""

    group: str
    shape: Shape
    dtype: str
    # The arguments' shapes and standard deviations.
    arguments: Sequence[tuple[Shape, float]]
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    torch: Callable[..., Any]
    # For dropout. Its JAX functions also take a key, and each contender draws its own mask.
    rate: float | None = None
    products: int = 0  # Of `shape`, in the forward.
    backward_reads_arguments: bool = True
    least_magnitude: float = 1e-6  # No dtype rounds this to 0.

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @functools.cached_property
    def out_shape(self) -> Shape:
        arguments = [jax.ShapeDtypeStruct(shape, self.dtype) for shape, _ in self.arguments]
        return jax.eval_shape(self.plain, *arguments, **self.keywords()).shape

    @property
    def flops(self) -> int:
        return 6 * self.products * math.prod(self.shape)

    @property
    def traffic(self) -> int:
        """The bytes that a separate forward and backward can't avoid reading and writing."""
        arguments = sum(math.prod(shape) for shape, _ in self.arguments)
        elements = (2 + self.backward_reads_arguments) * arguments + 2 * math.prod(self.out_shape)
        return elements * jnp.dtype(self.dtype).itemsize

    def inputs(self) -> list[jax.Array]:
        """The arguments, then a cotangent."""
        rng = np.random.default_rng(0)

        def normal(shape: Shape, scale: float) -> jax.Array:
            values = rng.standard_normal(min(math.prod(shape), _MOST_DRAWS), np.float32) * scale
            values += np.copysign(self.least_magnitude, values)
            return jax.device_put(np.resize(values.astype(jnp.dtype(self.dtype)), shape))

        return [normal(shape, scale) for shape, scale in [*self.arguments, (self.out_shape, 1.0)]]

    def keywords(self) -> dict[str, jax.Array]:
        return {} if self.rate is None else {"key": jax.random.key(0)}


def torch_module() -> Any:
    """PyTorch is optional, and slow to import."""
    import torch

    return torch
