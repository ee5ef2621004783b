"""`dropout` and `dropout_mask`."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.base import validate
from jaxops.base.dtypes import working_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.arithmetic import multiply
from jaxops.ops.dropout import mask
from jaxops.ops.dropout.arguments import checked_mask_shape, checked_rate, key_words
from jaxops.ops.dropout.rule import Dropout

_MODES = ("upscale_in_train", "downscale_in_infer")


def dropout(
    x: ArrayLike,
    rate: ArrayLike,
    *,
    key: Array | None = None,
    deterministic: bool = False,
    mode: str = "upscale_in_train",
    broadcast_dims: Sequence[int] = (),
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> Array:
    """Sets each element to 0 with probability `rate`. Scaling is done in float32, and rounded once.

    The mask depends only on the key, the rate and each element's position. The backward regenerates it.
    A dropped element is 0 even if it was inf or NaN.

    Args:
        x: The array.
        rate: In [0, 1], resolved to 2**-16. It may be traced and differentiated. A traced rate that is out
            of range gives NaN.
        key: A typed or legacy JAX key. Not needed when `deterministic`, or for a rate of 0 that isn't traced.
        deterministic: Inference: nothing is dropped.
        mode: "upscale_in_train" is `x * mask / (1 - rate)`, and `x` at inference. "downscale_in_infer" is
            `x * mask`, and `x * (1 - rate)` at inference.
        broadcast_dims: The axes along which the mask is shared, as in Flax.
        axis_name: Gives each position along this `shard_map` or `vmap` axis, or these axes, a mask of its
            own. Without it, those that share a key share the mask.
        implementation: "xla", "ffi", "pallas_gpu", "pallas_tpu", or None for the best. A named one raises if
            it can't run.

    Returns:
        An array of `x`'s shape and dtype.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> jaxops.dropout(jnp.ones(6), 0.5, key=jax.random.key(0))
        Array([0., 2., 0., 2., 2., 2.], dtype=float32)
    """
    x, checked, settings = validate.float_array("x", x), checked_rate(rate), current_settings(implementation)
    upscales = validate.one_of("mode", mode, _MODES) == "upscale_in_train"
    mask_shape = checked_mask_shape(x.shape, broadcast_dims)
    one = 1 + 0 * checked.value  # NaN for a traced rate that is out of range.

    if validate.flag("deterministic", deterministic) or (checked.is_static and checked.value == 0):
        if checked.is_static and (upscales or checked.value == 0):
            return x
        factor = one if upscales else 1 - checked.value
        return multiply(
            jnp.where(factor == 0, 0, x), factor, out_dtype=x.dtype, implementation=implementation
        )

    operands = {
        "x": jnp.atleast_1d(x),
        "key": key_words(key, axis_name),
        "threshold": checked.threshold(),
        "scale": jnp.asarray(checked.upscale() if upscales else one, working_dtype(x.dtype)),
        "origin": jnp.zeros(len(mask_shape), np.uint32),
    }
    return apply(settings, Dropout(mask_shape=mask_shape, out_dtype=x.dtype), operands)["out"].reshape(
        x.shape
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mask(shape: tuple[int, ...], mask_shape: tuple[int, ...], key: Array, threshold: Array) -> Array:
    keep = mask.keep_mask(mask_shape, mask_shape, key, threshold, jnp.zeros(len(mask_shape), np.uint32))
    return jnp.broadcast_to(keep, shape or (1,)).reshape(shape)


def dropout_mask(
    key: Array,
    shape: Sequence[int],
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> Array:
    """The boolean mask that `dropout` uses: True where an element is kept.

    Args:
        key: As in `dropout`. So are `rate`, `broadcast_dims` and `axis_name`. A traced rate that is out of
            range keeps every element, all of which `dropout` turns into NaN.
        shape: The shape of the array, and of the result.
        implementation: Checked, and otherwise unused: every implementation has this mask.

    Example:
        >>> import jax, jaxops
        >>> jaxops.dropout_mask(jax.random.key(0), (6,), 0.5)
        Array([False,  True, False,  True,  True,  True], dtype=bool)
    """
    current_settings(implementation)
    try:
        sizes: tuple[Any, ...] = tuple(
            size if jax.export.is_symbolic_dim(size) else operator.index(size)
            for size in (shape if np.iterable(shape) else [shape])
        )
    except TypeError:
        raise TypeError(
            f"shape must be a sequence of integers, and static under jit; got {shape!r}"
        ) from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative sizes; got {shape}")
    return _mask(
        sizes,
        checked_mask_shape(sizes, broadcast_dims),
        key_words(key, axis_name),
        checked_rate(rate).threshold(),
    )
