"""`add`, `subtract`, `multiply` and `divide`, for any mix of dtypes and any broadcast."""

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype, working_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.arithmetic.rule import Arithmetic


def _arithmetic(
    op: str, x: ArrayLike, y: ArrayLike, out_dtype: DTypeLike | None, implementation: str | None
) -> Array:
    operands = {"x": validate.array_or_scalar("x", x), "y": validate.array_or_scalar("y", y)}
    rank = len(validate.broadcast_shape(**operands))
    promoted = result_dtype(*operands.values())
    dtype = promoted if out_dtype is None else validate.float_dtype("out_dtype", out_dtype)

    def aligned(operand: Array) -> Array:
        if operand.weak_type:  # A Python scalar is a float64 when 64-bit types are on.
            operand = operand.astype(working_dtype(promoted, dtype))
        return lax.expand_dims(operand, range(rank - operand.ndim))

    operands = {name: aligned(operand) for name, operand in operands.items()}
    return apply(
        current_settings(implementation),
        Arithmetic(op=op, out_dtype=dtype, out_dtype_is_explicit=out_dtype is not None),
        operands,
    )["out"]


def add(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x + y` in float32, and rounds it once.

    Each gradient has its operand's dtype and shape. Along a broadcast it is summed in float32, from unrounded
    terms.

    Args:
        x: An array of any float dtype, or a Python scalar, which keeps float32 precision.
        y: Likewise. The two broadcast as in NumPy.
        out_dtype: The result's dtype. By default the arrays promote as in `jax.numpy`, and a Python scalar
            doesn't widen them. `a += b` is `add(a, b, out_dtype=a.dtype)`.
        implementation: For the backward, as in `linear`. The forward is always XLA's, so that it can fuse
            with its neighbours.

    Returns:
        The sum, with the broadcast shape.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.add(jnp.float16(2048), jnp.float32(1.0002), out_dtype=jnp.float16).item()
        2050.0
    """
    return _arithmetic("add", x, y, out_dtype, implementation)


def subtract(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x - y` in float32, and rounds it once. The arguments and gradients are as in `add`."""
    return _arithmetic("subtract", x, y, out_dtype, implementation)


def multiply(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x * y` in float32, and rounds it once. The arguments and gradients are as in `add`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.multiply(jnp.float16(0.01), 65536.0)  # The scalar doesn't fit in float16.
        Array(655.5, dtype=float16)
    """
    return _arithmetic("multiply", x, y, out_dtype, implementation)


def divide(
    x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None, implementation: str | None = None
) -> Array:
    """Computes `x / y` in float32, and rounds it once. The arguments and gradients are as in `add`."""
    return _arithmetic("divide", x, y, out_dtype, implementation)
