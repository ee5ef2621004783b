"""`rms_norm` and `layer_norm`."""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jaxops.ops.norm.arguments import normalise
from jaxops.ops.norm.rule import LayerNorm, RmsNorm


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """Computes `x / sqrt(mean(x**2) + epsilon) * (scale_offset + scale)` in float32, and rounds it once.

    The mean is over the last axis. The backward saves the input and one number for each row.

    With a residual, the saved input is the sum if that is float32, and otherwise its two terms. Squares must
    fit in float32, which holds for values up to about 1e17. Where terms cancel, as when a bias takes a result
    to nearly zero, the error bound grows by 1e-6 of the terms' sizes. On an Explicit mesh, an `x` that is
    sharded along its last axis is gathered first. In `shard_map`, each device normalises the columns that it
    has. All this holds for `layer_norm` too.

    Args:
        x: An array of shape `[..., N]`.
        scale: Of shape `[N]` and any float dtype, which its gradient has too. With None, nothing is scaled.
        epsilon: A number, 0 or more.
        scale_offset: Added to `scale` in float32. It is 1 for a scale that starts at zero, as in Gemma.
        residual: Of `x`'s shape. Then `x + residual` is normalised, before that sum is rounded.
        out_dtype: By default, `x`'s.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Returns:
        The normalised array. With a `residual`, a pair: that, and `x + residual` in their promoted dtype.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.rms_norm(jnp.array([300, -300], jnp.float16), jnp.array([1.0, 2.0]))
        Array([ 1., -2.], dtype=float16)
    """
    return normalise(
        RmsNorm,
        x,
        scale,
        None,
        epsilon=epsilon,
        scale_offset=scale_offset,
        residual=residual,
        out_dtype=out_dtype,
        implementation=implementation,
    )


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """Computes `(x - mean(x)) / sqrt(var(x) + epsilon) * (scale_offset + scale) + bias`, and rounds it once.

    The mean and the variance are over the last axis, in float32. A mean far larger than the deviation costs
    no accuracy. The backward saves the input and two numbers for each row.

    Args:
        x: An array of shape `[..., N]`.
        scale: Of shape `[N]` and any float dtype, which its gradient has too. With None, nothing is scaled.
        bias: Likewise.
        epsilon: A number, 0 or more.
        scale_offset: Added to `scale` in float32. It is 1 for a scale that starts at zero.
        residual: Of `x`'s shape. Then `x + residual` is normalised, before that sum is rounded.
        out_dtype: By default, `x`'s.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Returns:
        The normalised array. With a `residual`, a pair: that, and `x + residual` in their promoted dtype.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x = jnp.array([1, 3], jnp.bfloat16)
        >>> jaxops.layer_norm(x, residual=jnp.array([1000.0, 1000.0]))
        (Array([-1, 1], dtype=bfloat16), Array([1001., 1003.], dtype=float32))
    """
    return normalise(
        LayerNorm,
        x,
        scale,
        bias,
        epsilon=epsilon,
        scale_offset=scale_offset,
        residual=residual,
        out_dtype=out_dtype,
        implementation=implementation,
    )
