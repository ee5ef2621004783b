"""`batch_norm` and `group_norm`."""

import numbers
from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.backends.stage import Arrays
from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.group_norm.rule import BatchNorm, GroupNorm
from jaxops.ops.group_norm.stages import Grouped
from jaxops.ops.layers import checked_activation
from jaxops.ops.norm.arguments import checked_epsilon


def _operands(x: Any, scale: Any, bias: Any, residual: Any) -> Arrays:
    x = validate.float_array("x", x)
    if x.ndim < 2 or not x.shape[-1]:
        raise ValueError(f"x must have the shape [batch, ..., channels], with a channel; got {x.shape}")
    given = {"residual": (residual, x.shape), "scale": (scale, x.shape[-1:]), "bias": (bias, x.shape[-1:])}
    why = f"since x has {x.shape}"
    return {"x": x} | {
        name: validate.shaped_array(name, value, shape, why)
        for name, (value, shape) in given.items()
        if value is not None
    }


def _dtypes(operands: Arrays, out_dtype: Any) -> dict[str, Any]:
    if out_dtype is None:
        return {
            "out_dtype": result_dtype(*(operands[name] for name in ("x", "residual") if name in operands))
        }
    return {"out_dtype": validate.float_dtype("out_dtype", out_dtype), "out_dtype_is_explicit": True}


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-6,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Array:
    """Computes `activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)`, rounded once.

    Each example has a mean and a variance for each group of neighbouring channels, over all its positions.
    The backward saves `x` and those. With a residual and an activation it also saves the residual, or for a
    ReLU the result.

    Args:
        x: `[batch, ..., channels]`.
        scale: `[channels]`, of any float dtype, or None. So is `bias`.
        groups: How many there are. With one for each channel, this is an instance norm.
        epsilon: A number, 0 or more.
        residual: Of `x`'s shape.
        activation: As in `linear`.
        out_dtype: By default, that of `x + residual`.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.group_norm(jnp.array([[1, 3, 50, 10]], jnp.bfloat16), groups=2, activation="relu")
        Array([[0, 1, 1, 0]], dtype=bfloat16)
    """
    operands = _operands(x, scale, bias, residual)
    *axes, channels = operands["x"].shape
    if (
        isinstance(groups, bool)
        or not isinstance(groups, numbers.Integral)
        or groups < 1
        or channels % groups
    ):
        raise ValueError(f"groups must be an integer that divides the {channels} channels; got {groups!r}")
    activation = checked_activation(activation, optional=True)
    norm = Grouped(
        groups=int(groups), row_rank=len(axes) - 1, epsilon=checked_epsilon(epsilon), activation=activation
    )
    return apply(
        current_settings(implementation), GroupNorm(norm=norm, **_dtypes(operands, out_dtype)), operands
    )["out"]


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Like `group_norm`, with each channel's statistics taken over the whole batch, as in training.

    Args:
        x: As in `group_norm`. So are the other arguments.
        axis_name: The `shard_map` axis, or axes, over which the batch is sharded.

    Returns:
        The result, and the batch's mean and biased variance in float32, for your running averages.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> out, mean, variance = jaxops.batch_norm(jnp.array([[1], [5]], jnp.bfloat16))
        >>> out.ravel(), mean, variance
        (Array([-1, 1], dtype=bfloat16), Array([3.], dtype=float32), Array([4.], dtype=float32))
    """
    operands = _operands(x, scale, bias, residual)
    *axes, channels = operands["x"].shape
    norm = Grouped(
        groups=channels,
        row_rank=len(axes),
        epsilon=checked_epsilon(epsilon),
        activation=checked_activation(activation, optional=True),
        across=()
        if axis_name is None
        else tuple(axis_name)
        if isinstance(axis_name, tuple | list)
        else (axis_name,),
    )
    op = BatchNorm(norm=norm, results=("out", "mean", "variance"), **_dtypes(operands, out_dtype))
    found = apply(current_settings(implementation), op, operands)
    return found["out"], found["mean"], found["variance"]
