"""`linear`: a matrix product fused with its bias and activation."""

import functools
from collections.abc import Hashable
from typing import Any

from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import resharded
from jaxops.ops.linear.arguments import checked_layer
from jaxops.ops.linear.rule import Linear
from jaxops.recipe import Recipe


def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    transpose_x: bool = False,
    transpose_w: bool = False,
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    quantize: str | Recipe | None = None,
    out_dtype: DTypeLike | None = None,
    out_sharding: Any = None,
    axis_name: Hashable | None = None,
    return_preactivation: bool = False,
    implementation: str | None = None,
) -> Any:
    """Computes `activation(x @ w + bias)` in float32, and rounds it once.

    Each gradient has its input's dtype and is rounded once too, so a float32 weight used in bfloat16 gets a
    gradient that never passed through bfloat16.

    The backward saves `x` and `w` only if the other's gradient is wanted. An activation also saves its slope,
    or for a squared ReLU the pre-activation, in the compute dtype, or in float32 if the output has another
    dtype. A ReLU uses its output instead, unless that is float16 and the compute dtype isn't. Where XLA or
    AVX-512 BF16 multiplies, the activation's gradient is rounded to the compute dtype too.

    Under `vmap`, examples that share `w` fold into one kernel call. Ensembles and per-example gradients of
    `w` take a call for each example, or XLA if they are small.

    Args:
        x: `[..., K]`, or `[K, ...]` with `transpose_x`.
        w: `[K, N]`, or `[N, K]` with `transpose_w`. It may be a `QuantizedArray`.
        bias: `[N]`. It is added unrounded.
        activation: None, "relu", "squared_relu", "sigmoid", "silu", "gelu" (exact) or "gelu_tanh".
        transpose_x: Whether the first axis of `x` is the contracted one.
        transpose_w: Whether the last axis of `w` is the contracted one.
        policy: A `Policy`, its string or a `jmp.Policy`. `x` and `w` are rounded to its compute dtype, which
            is also the result's. Without one, the arrays promote as in `jax.numpy`.
        precision: For float32 matmuls, as in `jnp.matmul`.
        quantize: "int8", "fp8" or a `Recipe`, to multiply in 8 bits at any size. The backward then saves `x`
            in 8 bits, except on an Auto mesh.
        out_dtype: Overrides the result's dtype, for instance to get float32 logits.
        out_sharding: The result's sharding on an Explicit mesh.
        axis_name: The `shard_map` axis, or axes, over which K is sharded. The parts are summed in float32
            before the bias and activation.
        return_preactivation: Also return `x @ w + bias`, for `linear_grad`.
        implementation: "xla", "ffi", "pallas_gpu", "pallas_tpu", or None for the best. A named one raises if
            it can't run.

    Returns:
        The `[..., N]` array, or the pair `(result, preactivation)`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, -1.0], [1.0, -1.0]])
        >>> jaxops.linear(x, w, jnp.ones(2), activation="relu", policy="c=bf16")
        Array([[4, 0]], dtype=bfloat16)
    """
    operands = {"x": validate.float_array("x", x), "w": validate.weight("w", w)}
    layer, shape = checked_layer(
        operands["x"], operands["w"], activation, transpose_x, transpose_w, policy, precision, quantize
    )
    if bias is not None:
        operands["bias"] = validate.shaped_array(
            "bias", bias, shape[-1:], f"to match w {operands['w'].shape}"
        )
    promoted = result_dtype(*operands.values()) if policy is None else layer.compute_dtype
    dtype = promoted if out_dtype is None else validate.float_dtype("out_dtype", out_dtype)
    names = (
        ("out", "preactivation") if validate.flag("return_preactivation", return_preactivation) else ("out",)
    )

    op = Linear(results=names, layer=layer, out_dtype=dtype, out_dtype_is_explicit=out_dtype is not None)
    call = functools.partial(apply, current_settings(implementation))
    results = op.on_shards(call, operands, {} if axis_name is None else {"k": axis_name})
    if out_sharding is not None:
        results = {name: resharded(result, out_sharding) for name, result in results.items()}
    return (results["out"], results["preactivation"]) if return_preactivation else results["out"]
