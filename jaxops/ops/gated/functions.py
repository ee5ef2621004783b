"""`gated`, `swiglu`, `geglu` and `glu`: an activation times a second array."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype, working_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.gated.rule import Gated, Glu


def gated(
    gate: ArrayLike, up: ArrayLike, *, activation: str = "silu", implementation: str | None = None
) -> Array:
    """Computes `activation(gate) * up` in float32, and rounds it once.

    The backward is one pass that recomputes the activation, so only the inputs are saved.

    Args:
        gate: The activation's input.
        up: Broadcasts with `gate`, and promotes with it as in `jax.numpy`.
        activation: "relu", "squared_relu", "sigmoid", "silu", "gelu" (exact) or "gelu_tanh".
        implementation: "xla", "ffi", "pallas_gpu", "pallas_tpu", or None for the best. A named one raises if
            it can't run.

    Returns:
        The product, in the promoted dtype.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.gated(jnp.array([-jnp.inf, 0, 20]), jnp.array([1.0, 2, 3]))
        Array([ 0.,  0., 60.], dtype=float32)
    """
    operands = {"gate": validate.array_or_scalar("gate", gate), "up": validate.array_or_scalar("up", up)}
    shape = validate.broadcast_shape(**operands)
    op = Gated(
        activation=validate.one_of("activation", activation, ACTIVATIONS),
        out_dtype=result_dtype(*operands.values()),
    )
    # Widening before the broadcast has its gradient summed in float32.
    operands = {
        name: operand
        if operand.shape == shape
        else jnp.broadcast_to(operand.astype(working_dtype(op.out_dtype)), shape)
        for name, operand in operands.items()
    }
    return apply(current_settings(implementation), op, operands)["out"]


def swiglu(gate: ArrayLike, up: ArrayLike, *, implementation: str | None = None) -> Array:
    """Computes `silu(gate) * up`. See `gated`."""
    return gated(gate, up, activation="silu", implementation=implementation)


def geglu(gate: ArrayLike, up: ArrayLike, *, implementation: str | None = None) -> Array:
    """Computes `gelu(gate) * up`, with the exact GELU. See `gated`."""
    return gated(gate, up, activation="gelu", implementation=implementation)


def glu(
    x: ArrayLike, axis: int = -1, *, activation: str = "sigmoid", implementation: str | None = None
) -> Array:
    """Computes `first half * activation(second half)`, as `jax.nn.glu` and `torch.nn.GLU` do, rounding once.

    Args:
        x: An array whose size along `axis` is even.
        axis: The axis to halve.
        activation: "relu", "squared_relu", "sigmoid", "silu", "gelu" (exact) or "gelu_tanh".
        implementation: "xla", "ffi", "pallas_gpu", "pallas_tpu", or None for the best. A named one raises if
            it can't run.

    Returns:
        An array of `x`'s dtype, half as long along `axis`.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> jaxops.glu(jnp.array([3.0, 4, 0, 0]))
        Array([1.5, 2. ], dtype=float32)
    """
    x = validate.float_array("x", x)
    index = validate.axis_index("axis", axis, x.shape)
    if x.shape[index] % 2:
        raise ValueError(f"the size of axis {axis} must be even; got {x.shape[index]}, in shape {x.shape}")
    op = Glu(activation=validate.one_of("activation", activation, ACTIVATIONS), axis=index, out_dtype=x.dtype)
    return apply(current_settings(implementation), op, {"x": x})["out"]
