"""Turns dropout's key, rate and axes into what defines its mask."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base import validate
from jaxops.ops.dropout import mask


@dataclasses.dataclass(frozen=True)
class Rate:
    """`value` is a float, or else traced. A traced rate outside [0, 1] becomes NaN."""

    value: Any

    @property
    def is_static(self) -> bool:
        return isinstance(self.value, float)

    def threshold(self) -> Array:
        # From float32, so that a rate gives the same mask whether it is traced or not. NaN keeps everything.
        numpy: Any = np if self.is_static else jnp
        return numpy.round(numpy.nan_to_num(numpy.float32(self.value)) * mask.RESOLUTION).astype(np.uint32)

    def upscale(self) -> Any:
        """1 / (1 - rate). At rate 1 nothing is kept, and any finite value serves."""
        return 1 / (
            1 - self.value + (self.value == 1)
            if self.is_static
            else jnp.where(self.value == 1, 1, 1 - self.value)
        )


def checked_rate(rate: Any) -> Rate:
    is_number = isinstance(rate, int | float | np.generic | np.ndarray | jax.Array) and not isinstance(
        rate, bool
    )
    if (
        not is_number
        or np.shape(rate) != ()
        or not jnp.isdtype(jnp.result_type(rate), ("integral", "real floating"))
    ):
        raise TypeError(f"rate must be one number in [0, 1]; got {rate!r}")
    if isinstance(rate, jax.core.Tracer):
        traced: Any = rate
        traced = traced if traced.dtype == np.float64 else traced.astype(np.float32)
        return Rate(jnp.where((traced >= 0) & (traced <= 1), traced, jnp.nan))
    if not 0 <= float(rate) <= 1:
        raise ValueError(f"rate must be in [0, 1]; got {rate}")
    return Rate(float(rate))


def key_words(key: Any, axis_name: Hashable | None) -> Array:
    """Threefry's two key words. A longer key, such as rbg's, is hashed down to two."""
    if key is None:
        raise ValueError("dropout needs a key unless deterministic=True; got key=None")
    key = validate.random_key(key)
    words = key if key.shape else jax.random.key_data(key)
    if axis_name is not None:
        # No hash of a mask has this counter, since its first word is too large for a column's.
        counter = jnp.stack([np.uint32(2**32 - 1), lax.axis_index(axis_name).astype(np.uint32)])
        words = jnp.concatenate([jnp.pad(words, (0, words.size % 2)), counter])
    return words if words.shape == (2,) else _hashed(words)


@jax.jit
def _hashed(words: Array) -> Array:
    first, *rest = jnp.pad(words.ravel(), (0, words.size % 2)).reshape(-1, 2)
    pair = first[0], first[1]
    for counter in rest:
        pair = mask.threefry(pair, (counter[0], counter[1]))
    return jnp.stack(pair)


def checked_mask_shape(shape: tuple[int, ...], broadcast_dims: Any) -> tuple[int, ...]:
    """`shape`, with 1 along the axes that share the mask. A scalar counts as one element of a row."""
    dims = broadcast_dims if isinstance(broadcast_dims, Iterable) else (broadcast_dims,)
    shared = {validate.axis_index("an axis in broadcast_dims", dim, shape) for dim in dims}
    mask_shape = tuple(1 if axis in shared else size for axis, size in enumerate(shape, -len(shape))) or (1,)
    if any(isinstance(size, int) and size > 2**32 for size in (math.prod(mask_shape[:-1]), mask_shape[-1])):
        raise ValueError(f"a mask has at most 2**32 rows and 2**32 columns; got shape {mask_shape}")
    return mask_shape
