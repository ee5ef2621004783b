"""`dropout` and `dropout_mask`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops import checks
from jaxops.dispatch import Labels, Op, Run, Shapes, Wanted, apply
from jaxops.dtypes import working_dtype
from jaxops.kernels import elementwise_stages, mask
from jaxops.kernels.stage import Arrays
from jaxops.ops.arithmetic import multiply
from jaxops.ops.dropout_arguments import checked_mask_shape, checked_rate, key_words
from jaxops.settings import current_settings

_MODES = ("upscale_in_train", "downscale_in_infer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dropout(Op):
    """Its operands are those of its stage."""

    name = "dropout"
    mask_shape: tuple[int, ...]

    def _drop(self, run: Run, operands: Arrays, dtype: Any) -> Array:
        stage = elementwise_stages.Dropout(mask_shape=self.mask_shape, result_dtypes=(("out", dtype),))
        return run(stage, operands)["out"]

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        # The backward regenerates the mask. Only the gradient of a learned rate needs x.
        saved = {name: operand for name, operand in operands.items() if name != "x" or "scale" in perturbed}
        return {"out": self._drop(run, operands, self.out_dtype)}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        dout, gradients = cotangents["out"], {}
        if "x" in wanted:
            gradients["x"] = self._drop(run, saved | {"x": dout}, wanted["x"].dtype)
        if "scale" in wanted:
            dtype = wanted["scale"].dtype
            kept = self._drop(run, saved | {"scale": jnp.ones_like(saved["scale"])}, dtype)
            gradients["scale"] = (kept * dout.astype(dtype)).sum(range(-len(self.mask_shape), 0))
        return gradients

    def labels(self, shapes: Shapes) -> Labels:
        axes = tuple(range(-len(shapes["x"]), 0))
        examples = axes[: -len(self.mask_shape)]
        vectors = dict.fromkeys(("key", "origin"), (*examples, None))
        return {"x": axes, "out": axes, "threshold": examples, "scale": examples, **vectors}

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        origin, shape = operands["origin"], operands["x"].shape
        for axis in range(-len(self.mask_shape), 0):
            if axis in mesh_axes:
                origin = origin.at[..., axis].add(
                    lax.axis_index(mesh_axes[axis]).astype(np.uint32) * np.uint32(shape[axis])
                )
        return call(self, operands | {"origin": origin})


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

    Args:
        x: The array.
        rate: In [0, 1], resolved to 2**-16. It may be traced, and then gives NaN if it is out of range.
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
    x, checked, settings = checks.float_array("x", x), checked_rate(rate), current_settings(implementation)
    upscales = checks.one_of("mode", mode, _MODES) == "upscale_in_train"
    mask_shape = checked_mask_shape(x.shape, broadcast_dims)
    one = 1 + 0 * checked.value  # NaN for a traced rate that is out of range.

    if checks.flag("deterministic", deterministic) or (checked.is_static and checked.value == 0):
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
