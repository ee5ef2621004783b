"""`gated`, `swiglu` and `geglu`: an activation times a second array."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops import checks
from jaxops.activations import ACTIVATIONS
from jaxops.dispatch import Labels, Op, Run, Shapes, Wanted, apply, by_operand, gradient_dtypes
from jaxops.dtypes import result_dtype, working_dtype
from jaxops.kernels.elementwise_stages import GatedBackward, GatedForward
from jaxops.kernels.stage import Arrays
from jaxops.settings import current_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gated(Op):
    name = "gated"
    activation: str

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = GatedForward(activation=self.activation, result_dtypes=(("out", self.out_dtype),))
        return run(stage, operands), operands if "gate" in perturbed else {"gate": operands["gate"]}

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = GatedBackward(
            activation=self.activation, result_dtypes=gradient_dtypes(wanted, ("gate", "up"))
        )
        return by_operand(run(stage, {"dout": cotangents["out"], **saved}))

    def labels(self, shapes: Shapes) -> Labels:
        return dict.fromkeys(("gate", "up", "out"), tuple(range(len(shapes["gate"]))))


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
    operands = {"gate": checks.array_or_scalar("gate", gate), "up": checks.array_or_scalar("up", up)}
    shape = checks.broadcast_shape(**operands)
    op = Gated(
        activation=checks.one_of("activation", activation, ACTIVATIONS),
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
