"""Flax NNX's norms, on our ops."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxops.base import validate
from jaxops.base.dtypes import common_dtype
from jaxops.nnx.dense import host_options
from jaxops.ops import layers
from jaxops.ops.norm import rule
from jaxops.ops.norm.arguments import checked_epsilon, normalise


def _checked(policy: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("axis_name", "axis_index_groups"):
        if options.get(name) is not None:
            raise ValueError(f"our norms need whole rows, so {name} can't be {options[name]!r}")
    epsilon = {"epsilon": checked_epsilon(options["epsilon"])} if "epsilon" in options else {}
    return host_options(policy, {**options, **epsilon})


def _axes(argument: str, axes: Any, shape: tuple[int, ...]) -> list[int]:
    listed = axes if hasattr(axes, "__iter__") else [axes]
    return sorted({validate.axis_index(argument, axis, shape) for axis in listed})


def _call(kind: type[rule.Norm], layer: Any, x: Array, mask: Array | None) -> Array:
    if mask is not None:
        raise ValueError(f"our norms take no mask, but Flax's do; got one of shape {jnp.shape(mask)}")
    parameters = [None if each is None else each[...] for each in (layer.scale, getattr(layer, "bias", None))]
    present = [each for each in parameters if each is not None]
    x = layers.promoted_input(jnp.asarray(x), present[0] if present else jnp.zeros(()))
    dtype = common_dtype(*(each.dtype for each in (x, *present))) if layer.dtype is None else layer.dtype

    def last_axis(rows: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Array:
        options = {"epsilon": layer.epsilon, "implementation": layer.implementation}
        return normalise(kind, rows, scale, bias, out_dtype=dtype, **options)

    axes = _axes("reduction_axes", layer.reduction_axes, x.shape)
    features = _axes("feature_axes", layer.feature_axes, x.shape)
    if present and not set(features) <= set(axes):
        raise ValueError(
            f"feature_axes must be among reduction_axes {layer.reduction_axes}; got {layer.feature_axes}"
        )
    # Left to its default, the dtype can follow autocast.
    out_dtype = None if layer.dtype is None and dtype == x.dtype else dtype
    if axes == [-1]:
        return last_axis(x, parameters[0], parameters[1], out_dtype)

    def spread(vector: Array) -> Array:
        """Widened first, so that its gradient is summed in float32."""
        wide = vector.astype(common_dtype(vector.dtype, jnp.dtype(jnp.float32)))
        placed = wide.reshape([x.shape[axis] if axis in features else 1 for axis in axes])
        return jnp.broadcast_to(placed, [x.shape[axis] for axis in axes]).ravel()

    last = range(-len(axes), 0)
    moved = jnp.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))
    scale, bias = (None if each is None else spread(each) for each in parameters)
    return jnp.moveaxis(last_axis(rows, scale, bias, out_dtype).reshape(moved.shape), last, axes)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` on `jaxops.rms_norm`, with the same parameters and initial values.

    It reads its input and parameters as stored, so `dtype` rounds only the result. It raises on a `mask`, and
    on `feature_axes` that aren't among the `reduction_axes`. Reducing any axis but the last costs a
    transpose. All this holds for `LayerNorm` too.

    Args:
        num_features: The size of the input's last axis.
        policy: Another way to give `param_dtype` and `dtype`.
        implementation: As in `jaxops.rms_norm`.
        **options: Those of `nnx.RMSNorm`, such as `rngs`, except `axis_name` and `promote_dtype`.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> layer = jaxops.nnx.RMSNorm(4, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        >>> layer.scale.dtype, layer(jnp.ones((2, 4))).dtype
        (dtype('float32'), dtype(bfloat16))
    """

    def __init__(
        self, num_features: int, *, policy: Any = None, implementation: str | None = None, **options: Any
    ) -> None:
        self.implementation = layers.checked_implementation(implementation)
        super().__init__(num_features, **_checked(policy, options))

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        return _call(rule.RmsNorm, self, x, mask)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` on `jaxops.layer_norm`, with the same parameters and initial values.

    Args:
        num_features: The size of the input's last axis.
        policy: Another way to give `param_dtype` and `dtype`.
        implementation: As in `jaxops.layer_norm`.
        **options: Those of `nnx.LayerNorm`, such as `rngs`, except `axis_name` and `promote_dtype`. The
            variance is the accurate one, whatever `use_fast_variance` says.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> jaxops.nnx.LayerNorm(2, policy="c=bf16", rngs=nnx.Rngs(0))(jnp.array([1000.0, 1002.0]))
        Array([-1, 1], dtype=bfloat16)
    """

    def __init__(
        self, num_features: int, *, policy: Any = None, implementation: str | None = None, **options: Any
    ) -> None:
        self.implementation = layers.checked_implementation(implementation)
        super().__init__(num_features, **_checked(policy, options))

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _call(rule.LayerNorm, self, x, mask)
