"""What a benchmark consists of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    """One function, written three ways. Each is timed forward plus backward, for all its arguments."""

    group: str
    size: str
    dtype: str
    # The arguments' shapes and standard deviations.
    arguments: Sequence[tuple[Shape, float]]
    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    torch: Callable[..., Any]
    # For dropout. Its JAX functions also take a key, and each contender draws its own mask.
    rate: float | None = None

    def inputs(self) -> tuple[list[jax.Array], jax.Array]:
        """The arguments, and a cotangent."""
        rng = np.random.default_rng(0)

        def normal(shape: Shape, scale: float) -> jax.Array:
            values = rng.standard_normal(shape, np.float32) * scale
            return jnp.asarray(values + np.copysign(1e-6, values), self.dtype)  # No dtype rounds these to 0.

        arguments = [normal(shape, scale) for shape, scale in self.arguments]
        return arguments, normal(jax.eval_shape(self.plain, *arguments, **self.keywords()).shape, 1.0)

    def keywords(self) -> dict[str, jax.Array]:
        return {} if self.rate is None else {"key": jax.random.key(0)}
