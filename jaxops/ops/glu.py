"""`glu`: one half of an array, gated by the other."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from jaxops import checks
from jaxops.activations import ACTIVATIONS
from jaxops.dispatch import Labels, Op, Run, Shapes, Wanted, apply, by_operand, gradient_dtypes, labels_except
from jaxops.kernels.elementwise_stages import GluBackward, GluForward
from jaxops.kernels.stage import Arrays
from jaxops.settings import current_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Glu(Op):
    name = "glu"
    activation: str
    axis: int

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        stage = GluForward(
            activation=self.activation, axis=self.axis, result_dtypes=(("out", self.out_dtype),)
        )
        return run(stage, operands), operands

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        stage = GluBackward(
            activation=self.activation, axis=self.axis, result_dtypes=gradient_dtypes(wanted, ("x",))
        )
        return by_operand(run(stage, {"dout": cotangents["out"], **saved}))

    def labels(self, shapes: Shapes) -> Labels:
        return dict.fromkeys(("x", "out"), labels_except(self.axis, len(shapes["x"])))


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
    x = checks.float_array("x", x)
    index = checks.axis_index("axis", axis, x.shape)
    if x.shape[index] % 2:
        raise ValueError(f"the size of axis {axis} must be even; got {x.shape[index]}, in shape {x.shape}")
    op = Glu(activation=checks.one_of("activation", activation, ACTIVATIONS), axis=index, out_dtype=x.dtype)
    return apply(current_settings(implementation), op, {"x": x})["out"]
