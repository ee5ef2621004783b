"""`linear_cross_entropy`: a model's last product and its loss, without the logits."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.base import compat, validate
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.cross_entropy.formulas import Head
from jaxops.ops.cross_entropy.loss import CrossEntropy
from jaxops.ops.linear.arguments import checked_layer


def _for_each_token(argument: str, value: Any, x: Array) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{argument} must be an array; got {type(value).__name__}")
    if (array := jnp.asarray(value)).shape != x.shape[:-1]:
        raise ValueError(
            f"{argument} must have shape {x.shape[:-1]}, to match x {x.shape}; got {array.shape}"
        )
    return array


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_w: bool = False,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    reduction: str = "mean",
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> Array:
    """Computes the cross-entropy of `softmax(x @ w + bias)` against integer labels.

    The logits are float32, and exist only for a block of tokens at a time. Each gradient has its input's
    dtype, is summed in float32, and is rounded once.

    A mean's divisor and a loss scale are applied in float32 after the matmuls, so small gradients survive
    float16. A block has 256 tokens on a CPU, or 512 if it multiplies bfloat16 natively. On a GPU or TPU it
    has K tokens, from 1,024 to 4,096. Forward mode and second derivatives hold all the logits.

    A scalar loss takes three matmuls, or fewer if a gradient isn't wanted. The backward computes the logits
    again, which makes four, in these cases:

    - with `reduction="none"`, or under `vmap` or `jax.checkpoint`;
    - in a `scan` that is differentiated from outside, where each step would otherwise save a gradient of `w`;
    - with a sharded vocabulary, except on an Auto mesh of GPUs or TPUs;
    - with fewer than K / 4 tokens, whose logits are smaller than the gradient of `w`.

    On a CPU, ignored tokens cost no work. On a GPU or TPU they do, so that every loop has a fixed length.

    Args:
        x: `[..., K]`.
        w: `[K, V]`, or `[V, K]` with `transpose_w`.
        labels: `[...]`, integers. One that is neither a class nor `ignore_index` makes the loss NaN.
        bias: `[V]`. It is added unrounded. An entry of -inf rules its class out, under a soft cap too.
        transpose_w: Whether the last axis of `w` is the contracted one, as in a tied embedding.
        weights: `[...]`, which multiply the tokens' losses. They may be booleans.
        ignore_index: Tokens with this label have a loss of 0. None ignores no label.
        label_smoothing: The share of each target that all classes get, as in `optax.smooth_labels`.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        soft_cap: Replaces each logit z with `soft_cap * tanh(z / soft_cap)`.
        reduction: "mean", "sum" or "none". The mean divides by the sum of the weights of the tokens that
            aren't ignored, and is 0 if that is.
        policy: A `Policy`, its string or a `jmp.Policy`. `x` and `w` are rounded to its compute dtype.
            Without one, they promote as in `jax.numpy`.
        precision: For float32 matmuls, as in `jnp.matmul`.
        axis_name: The `shard_map` axis, or axes, over which V is sharded. Labels count from the first shard.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Returns:
        A float32 scalar, or `[...]` with `reduction="none"`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w = jnp.ones((3, 8), jnp.bfloat16), jnp.ones((8, 4), jnp.bfloat16)
        >>> jaxops.linear_cross_entropy(x, w, jnp.array([0, 3, -100]), reduction="none").round(3)
        Array([1.386, 1.386, 0.   ], dtype=float32)
    """
    x, w = validate.float_array("x", x), validate.weight("w", w)
    layer, shape = checked_layer(x, w, None, False, transpose_w, policy, precision)
    if shape[-1] == 0:
        raise ValueError(f"w must have at least one class; got shape {w.shape}")
    operands = {"x": x, "w": w, "labels": _for_each_token("labels", labels, x)}
    if not jnp.issubdtype(operands["labels"].dtype, jnp.integer):
        raise TypeError(f"labels must be integers, the indices of classes; got {operands['labels'].dtype}")
    if bias is not None:
        operands["bias"] = validate.shaped_array("bias", bias, shape[-1:], f"to match w {w.shape}")
    if weights is not None:
        operands["weights"] = _for_each_token("weights", weights, x)
        if jnp.issubdtype(operands["weights"].dtype, jnp.complexfloating):
            raise TypeError(f"weights must be real; got {operands['weights'].dtype}")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral | None):
        raise TypeError(
            f"ignore_index must be an integer or None, and static under jit; got {ignore_index!r}"
        )
    cap = validate.soft_cap(soft_cap)
    reduction = validate.one_of("reduction", reduction, ("mean", "sum", "none"))

    op = CrossEntropy(
        head=Head(layer, 1 / (cap or 1), cap, rules_out=cap is not None and bias is not None),
        may_save_gradients=not compat.is_inside_scan(),
        summed_axes=0 if reduction == "none" else x.ndim - 1,
        ignore_index=None if ignore_index is None else int(ignore_index),
        label_smoothing=validate.number("label_smoothing", label_smoothing, "from 0 to 1", 0, 1),
        z_loss=validate.number("z_loss", z_loss, "finite, and 0 or more", 0),
        is_mean=reduction == "mean",
        axis_name=tuple(axis_name) if isinstance(axis_name, list) else axis_name,
    )
    return apply(current_settings(implementation), op, operands)["out"]
