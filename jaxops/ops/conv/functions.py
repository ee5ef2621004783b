"""`conv_general_dilated`: a convolution fused with its bias and activation."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.base import validate
from jaxops.base.dtypes import FLOAT32, result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import resharded
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.conv.rule import Conv
from jaxops.ops.linear.arguments import make_layer
from jaxops.policy import compute_dtype


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    policy: Any = None,
    implementation: str | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, then a bias and an activation, computed in float32 and rounded once.

    Each gradient has its input's dtype, and the backward saves what that of `linear` does. On a CPU the
    results have the same bits for any number of threads, and channels last is the fastest layout. Under
    `vmap`, examples that share `rhs` fold into one batch. On a mesh, the batch and the output's channels may
    be sharded, and any other axis is gathered.

    Args:
        lhs: The images. It and the other positional arguments are JAX's, except that the two arrays may
            differ in dtype.
        rhs: The kernel. It may be a `QuantizedArray`.
        bias: One value for each channel of the output. It is added unrounded.
        activation: As in `linear`. So is `policy`.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w = jnp.array([[[1.0, 4, 2, 8]]]), jnp.array([[[-1.0, 1]]])
        >>> jaxops.conv_general_dilated(x, w, (1,), "VALID", activation="relu", policy="c=bf16")
        Array([[[3, 0, 6]]], dtype=bfloat16)
    """
    operands = {"x": validate.float_array("lhs", lhs), "w": validate.weight("rhs", rhs)}
    static = (
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
        batch_group_count,
    )
    # JAX checks them, and puts them in one form.
    types = [jax.ShapeDtypeStruct(each.shape, FLOAT32) for each in operands.values()]
    eqn = jax.make_jaxpr(lambda x, w: lax.conv_general_dilated(x, w, *static))(*types).eqns[-1]
    geometry = Geometry.of(eqn.params, types[0].shape, types[1].shape)
    dtype = result_dtype(*operands.values()) if policy is None else compute_dtype(policy)
    if bias is not None:
        why = f"for the output channels of rhs {types[1].shape}"
        operands["bias"] = validate.shaped_array("bias", bias, (geometry.size(operands, "w", 0),), why)
    if activation is not None:
        activation = validate.one_of("activation (if not None)", activation, ACTIVATIONS)
    out_dtype = result_dtype(*operands.values()) if policy is None else dtype
    if preferred_element_type is not None:
        out_dtype = validate.float_dtype("preferred_element_type", preferred_element_type)
    op = Conv(
        layer=make_layer(dtype, precision, activation),
        geometry=geometry,
        out_dtype=out_dtype,
        out_dtype_is_explicit=preferred_element_type is not None,
    )
    out = apply(current_settings(implementation), op, operands)["out"]
    return out if out_sharding is None else resharded(out, out_sharding)
