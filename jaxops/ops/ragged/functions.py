"""`ragged_dot`: each group of rows times its own matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import resharded
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.ragged.groups import MOST_ROWS, bounds
from jaxops.ops.ragged.rule import RaggedDot
from jaxops.policy import compute_dtype


def _integers(argument: str, value: Any) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{argument} must hold integers; got {value!r}") from None
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{argument} must hold integers; got {array.dtype}")
    return array


def _checked_offset(group_offset: Any, count: int, total: int) -> Array | None:
    if group_offset is None:
        if total != count:
            raise ValueError(
                f"group_sizes must have a size for each of the {count} groups in rhs; got {total}. "
                "If rhs has only some of the groups, pass group_offset"
            )
        return None
    offset = _integers("group_offset", group_offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must be one integer; got the shape {offset.shape}")
    if total < count:
        raise ValueError(f"group_sizes must have at least the {count} groups in rhs; got {total}")
    (given,) = jax.tree.leaves(group_offset)
    if not isinstance(given, jax.core.Tracer) and not 0 <= np.ravel(given)[0] <= total - count:
        raise ValueError(f"group_offset must be from 0 to {total - count}; got {group_offset}")
    return offset.reshape(())


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Any = None,
    out_sharding: Any = None,
    *,
    policy: Any = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Array:
    """`jax.lax.ragged_dot` at the cost of the rows, however many groups there are.

    The first `group_sizes[0]` rows of `lhs` are multiplied by `rhs[0]`, the next by `rhs[1]`, and so on. Sums
    are float32, and results and gradients are rounded once, as in `linear`. Rows past the last group give
    zeros, and an empty group's gradient is zero. A negative size counts as 0, and a group ends at the last
    row. A NaN stays in its own row or group.

    Args:
        lhs: `[M, K]`, sorted by group. M must be under 2**30.
        rhs: `[G, K, N]`.
        group_sizes: `[G]` integers. With `group_offset` it has the sizes of all groups, on any device.
        precision: For float32 matmuls, as in `jnp.matmul`.
        preferred_element_type: JAX's name for `out_dtype`.
        group_offset: The number of the first group in `rhs`, which may be traced. Other groups' rows give
            zeros, so inside `shard_map` a `psum` adds up the devices' results.
        out_sharding: The result's sharding on an Explicit mesh.
        policy: A `Policy`, its string or a `jmp.Policy`. `lhs` and `rhs` are rounded to its compute dtype,
            which is also the result's. Without one, the arrays promote as in `jax.numpy`.
        out_dtype: Overrides the result's dtype.
        implementation: "xla", "ffi", or None for the best. A named one raises if it can't run.

    Returns:
        The `[M, N]` array.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> experts = jnp.array([[[2.0]], [[3.0]]])
        >>> jaxops.ragged_dot(jnp.ones((4, 1)), experts, jnp.array([1, 2])).ravel()
        Array([2., 3., 3., 0.], dtype=float32)
    """
    x, w, sizes = (
        validate.float_array("lhs", lhs),
        validate.weight("rhs", rhs),
        _integers("group_sizes", group_sizes),
    )
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1]:
        raise ValueError(f"lhs must have shape [M, K] and rhs [G, K, N]; got lhs {x.shape} and rhs {w.shape}")
    if not isinstance(w.shape[0], int):
        raise ValueError(f"the number of groups must be static; got rhs {w.shape}")
    if sizes.ndim != 1:
        raise ValueError(f"group_sizes must have one axis; got the shape {sizes.shape}")
    if isinstance(rows := x.shape[0], int) and rows > MOST_ROWS:
        raise ValueError(f"lhs may have at most {MOST_ROWS:,} rows; got {rows:,}")
    if out_dtype is not None and preferred_element_type is not None:
        raise ValueError(
            f"give out_dtype or preferred_element_type; got {out_dtype!r} and {preferred_element_type!r}"
        )
    offset, chosen = (
        _checked_offset(group_offset, w.shape[0], len(sizes)),
        preferred_element_type if out_dtype is None else out_dtype,
    )
    name = "preferred_element_type" if out_dtype is None else "out_dtype"
    dtype = result_dtype(x, w) if policy is None else compute_dtype(policy)
    op = RaggedDot(
        layer=make_layer(dtype, precision),
        starts_at_0=offset is None,
        out_dtype=dtype if chosen is None else validate.float_dtype(name, chosen),
        out_dtype_is_explicit=chosen is not None,
    )
    out = apply(
        current_settings(implementation), op, {"x": x, "w": w, **bounds(sizes, rows, w.shape[0], offset)}
    )["out"]
    return out if out_sharding is None else resharded(out, out_sharding)
