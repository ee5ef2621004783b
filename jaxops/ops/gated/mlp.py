"""`gated_mlp`: the feed-forward block of Llama and its relatives, as one op."""

import functools
from collections.abc import Hashable
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.base import validate
from jaxops.base.dtypes import result_dtype
from jaxops.base.settings import current_settings
from jaxops.dispatch import apply
from jaxops.dispatch.sharding import resharded
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.gated.mlp_rule import GatedMlp
from jaxops.ops.linear.arguments import make_layer, recipe_of_call
from jaxops.policy import compute_dtype
from jaxops.recipe import Recipe


def _check_shapes(x: Array, w_gate: Array, w_up: Array, w_down: Array, *, transposed: bool) -> None:
    gate, down = (w.shape[::-1] if transposed else w.shape for w in (w_gate, w_down))
    ranks_fit = x.ndim > 0 and len(gate) == len(down) == 2
    if not (ranks_fit and w_up.shape == w_gate.shape and gate == (x.shape[-1], down[0])):
        forms = "[H, K], and w_down [N, H]" if transposed else "[K, H], and w_down [H, N]"
        raise ValueError(
            f"x must have shape [..., K], w_gate and w_up {forms}; got x {x.shape}, "
            f"w_gate {w_gate.shape}, w_up {w_up.shape} and w_down {w_down.shape}"
        )


def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    w_down: ArrayLike,
    *,
    activation: str = "silu",
    transpose_w: bool = False,
    policy: Any = None,
    precision: lax.PrecisionLike = None,
    quantize: str | Recipe | None = None,
    out_sharding: Any = None,
    axis_name: Hashable | None = None,
    implementation: str | None = None,
) -> Array:
    """Computes `(activation(x @ w_gate) * (x @ w_up)) @ w_down`.

    The backward saves only `x` and the two projections, and recomputes their product. Those `[..., H]`
    arrays and their gradients are held in the compute dtype, but a gate with a bias in float32. The result
    and each input's gradient are summed in float32 and rounded once.

    On an Explicit mesh any of K, H and N may be sharded, and partial sums are added in float32.

    Args:
        x: `[..., K]`.
        w_gate: `[K, H]`.
        w_up: `[K, H]`.
        w_down: `[H, N]`.
        activation: "relu", "squared_relu", "sigmoid", "silu", "gelu" (exact) or "gelu_tanh".
        transpose_w: Whether the weights are `[H, K]`, `[H, K]` and `[N, H]`, as PyTorch stores them.
        policy: As in `linear`. So are `precision`, `quantize`, `out_sharding` and `implementation`.
        axis_name: The `shard_map` axis, or axes, over which H is sharded. The parts are summed in float32.

    Returns:
        The `[..., N]` array, in the policy's compute dtype or else the promoted one.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> x, w, w_down = jnp.array([[1.0, 2.0]]), jnp.ones((2, 4)), jnp.ones((4, 1))
        >>> jaxops.gated_mlp(x, w, w, w_down, activation="relu", policy="c=bf16")
        Array([[36]], dtype=bfloat16)
    """
    given = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    operands = {
        name: (validate.float_array if name == "x" else validate.weight)(name, value)
        for name, value in given.items()
    }
    transpose_w = validate.flag("transpose_w", transpose_w)
    _check_shapes(**operands, transposed=transpose_w)
    dtype = result_dtype(*operands.values()) if policy is None else compute_dtype(policy)
    layer = make_layer(dtype, precision, transpose_w=transpose_w, recipe=recipe_of_call(quantize))
    op = GatedMlp(
        activation=validate.one_of("activation", activation, ACTIVATIONS),
        gate=layer,
        up=layer,
        down=layer,
        out_dtype=dtype,
    )
    call = functools.partial(apply, current_settings(implementation))
    out = op.on_shards(call, operands, {} if axis_name is None else {"h": axis_name})["out"]
    return out if out_sharding is None else resharded(out, out_sharding)
