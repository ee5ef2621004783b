"""Equinox layers that call our ops."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.base import validate
from jaxops.ops import layers
from jaxops.ops.dropout import dropout
from jaxops.ops.dropout.arguments import checked_rate
from jaxops.ops.gated import gated_mlp
from jaxops.ops.linear import linear
from jaxops.ops.norm import rule
from jaxops.ops.norm.arguments import checked_epsilon, normalise
from jaxops.policy import Policy
from jaxops.recipe import Recipe, checked_recipe

layers.require("equinox", extra="eqx")

import equinox as eqx  # noqa: E402

__all__ = ["Dropout", "GatedMLP", "LayerNorm", "Linear", "RMSNorm"]

_NO_STATE: Any = object()  # None is a state too.


class Linear(eqx.nn.Linear):
    """`eqx.nn.Linear` on `jaxops.linear`, with the same leaves and initial values.

    Under `jax.vmap` the whole batch is one kernel call. The input may also have leading axes of its own.

    Args:
        in_features: As in `eqx.nn.Linear`. So are `out_features`, `use_bias`, `dtype` and `key`.
        activation: Fused with the matmul and the bias, as in `jaxops.linear`. So are `quantize` and
            `implementation`.
        policy: Gives the dtypes of the parameters and of the computation.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.eqx
        >>> layer = jaxops.eqx.Linear(4, 4, activation="gelu", policy="c=bf16", key=jax.random.key(0))
        >>> layer.weight.dtype, jax.vmap(layer)(jnp.ones((2, 4))).dtype
        (dtype('float32'), dtype(bfloat16))
    """

    activation: str | None = eqx.field(static=True)
    policy: Policy | None = eqx.field(static=True)
    quantize: Recipe | None = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)

    def __init__(
        self,
        in_features: int | Literal["scalar"],
        out_features: int | Literal["scalar"],
        use_bias: bool = True,
        dtype: Any = None,
        *,
        activation: str | None = None,
        policy: Any = None,
        quantize: str | Recipe | None = None,
        implementation: str | None = None,
        key: Array,
    ) -> None:
        self.activation = layers.checked_activation(activation, optional=True)
        self.policy = layers.optional_policy(policy)
        self.quantize = checked_recipe(quantize)
        self.implementation = layers.checked_implementation(implementation)
        dtype = layers.policy_dtype(self.policy, "param_dtype", "dtype", dtype)
        super().__init__(in_features, out_features, use_bias, dtype, key=key)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        if self.in_features == "scalar":
            if jnp.shape(x) != ():
                raise ValueError(f"x must be a scalar, since in_features is; got shape {jnp.shape(x)}")
            x = jnp.broadcast_to(x, (1,))
        out = linear(
            layers.promoted_input(x, self.weight),
            self.weight,
            self.bias,
            activation=self.activation,
            transpose_w=True,
            policy=self.policy,
            quantize=self.quantize,
            implementation=self.implementation,
        )
        return out.squeeze(-1) if self.out_features == "scalar" else out


class GatedMLP(eqx.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` on `jaxops.gated_mlp`.

    The projections are `eqx.nn.Linear`s without biases, which hold the parameters.

    Args:
        in_features: The size of the input.
        hidden_features: The size of the gate.
        out_features: The size of the output. By default, `in_features`.
        activation: As in `jaxops.gated_mlp`. So are `quantize` and `implementation`.
        dtype: As in `Linear`. So are `policy` and `key`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.eqx
        >>> mlp = jaxops.eqx.GatedMLP(4, 4, policy="c=bf16", key=jax.random.key(0))
        >>> mlp.down_proj.weight.dtype, jax.vmap(mlp)(jnp.ones((2, 4))).dtype
        (dtype('float32'), dtype(bfloat16))
    """

    gate_proj: eqx.nn.Linear
    up_proj: eqx.nn.Linear
    down_proj: eqx.nn.Linear
    activation: str = eqx.field(static=True)
    policy: Policy | None = eqx.field(static=True)
    quantize: Recipe | None = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "silu",
        dtype: Any = None,
        policy: Any = None,
        quantize: str | Recipe | None = None,
        implementation: str | None = None,
        key: Array,
    ) -> None:
        self.activation = layers.checked_activation(activation, optional=False)
        self.policy = layers.optional_policy(policy)
        self.quantize = checked_recipe(quantize)
        self.implementation = layers.checked_implementation(implementation)
        dtype = layers.policy_dtype(self.policy, "param_dtype", "dtype", dtype)
        out_features = in_features if out_features is None else out_features
        gate_key, up_key, down_key = jax.random.split(key, 3)
        self.gate_proj = eqx.nn.Linear(in_features, hidden_features, False, dtype, key=gate_key)
        self.up_proj = eqx.nn.Linear(in_features, hidden_features, False, dtype, key=up_key)
        self.down_proj = eqx.nn.Linear(hidden_features, out_features, False, dtype, key=down_key)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        weights = [layer.weight for layer in layers.projections(self, eqx.nn.Linear)]
        return gated_mlp(
            layers.promoted_input(x, weights[0]),
            *weights,
            activation=self.activation,
            transpose_w=True,
            policy=self.policy,
            quantize=self.quantize,
            implementation=self.implementation,
        )


class Dropout(eqx.nn.Dropout):
    """`eqx.nn.Dropout` on `jaxops.dropout`. It draws other masks from the same keys.

    Args:
        p: The probability of dropping an element.
        inference: Whether to drop nothing. `eqx.nn.inference_mode` sets it.
        implementation: As in `jaxops.dropout`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.eqx
        >>> jaxops.eqx.Dropout(0.5)(jnp.ones(6), key=jax.random.key(0))
        Array([0., 2., 0., 2., 2., 2.], dtype=float32)
    """

    implementation: str | None = eqx.field(static=True)

    def __init__(self, p: float = 0.5, inference: bool = False, *, implementation: str | None = None) -> None:
        checked_rate(p)
        self.implementation = layers.checked_implementation(implementation)
        super().__init__(p, inference)

    def __call__(self, x: Array, *, key: Array | None = None, inference: bool | None = None) -> Array:  # type: ignore[override]
        rate = checked_rate(self.p)
        if validate.flag("inference", self.inference if inference is None else inference):
            return x
        if key is None and not (rate.is_static and rate.value == 0):
            raise RuntimeError("Dropout needs a key unless inference=True; got key=None")
        # As in Equinox, a rate that is an array is not learned.
        p = rate.value if rate.is_static else lax.stop_gradient(rate.value)
        return dropout(x, p, key=key, implementation=self.implementation)


def _normalised(kind: type[rule.Norm], layer: Any, x: Array, state: Any) -> Any:
    x = validate.float_array("x", x)
    rows = x.shape[: x.ndim - len(layer.shape)]
    if x.shape != (*rows, *layer.shape):
        raise ValueError(f"x's shape must end in the layer's, {layer.shape}; got {x.shape}")
    scale, bias = (None if each is None else each.ravel() for each in (layer.weight, layer.bias))
    out = normalise(
        kind,
        x.reshape(*rows, math.prod(layer.shape)),
        scale,
        bias,
        epsilon=layer.eps,
        out_dtype=layer.policy and layer.policy.compute_dtype,
        implementation=layer.implementation,
    ).reshape(x.shape)
    return out if state is _NO_STATE else (out, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`eqx.nn.RMSNorm` on `jaxops.rms_norm`, with the same leaves and initial values.

    Under `jax.vmap` the whole batch is one kernel call. The input may also have leading axes of its own.

    Args:
        shape: As in `eqx.nn.RMSNorm`. So are `eps`, `use_weight`, `use_bias` and `dtype`.
        policy: Gives the dtypes of the parameters and of the result.
        implementation: As in `jaxops.rms_norm`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.eqx
        >>> jaxops.eqx.RMSNorm(2, policy="c=bf16")(jnp.array([-300.0, 300.0]))
        Array([-1, 1], dtype=bfloat16)
    """

    policy: Policy | None = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: Any = None,
        *,
        policy: Any = None,
        implementation: str | None = None,
    ) -> None:
        self.policy = layers.optional_policy(policy)
        self.implementation = layers.checked_implementation(implementation)
        dtype = layers.policy_dtype(self.policy, "param_dtype", "dtype", dtype)
        super().__init__(shape, checked_epsilon(eps, "eps"), use_weight, use_bias, dtype)

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _normalised(rule.RmsNorm, self, x, state)


class LayerNorm(eqx.nn.LayerNorm):
    """`eqx.nn.LayerNorm` on `jaxops.layer_norm`, with the same leaves and initial values.

    Under `jax.vmap` the whole batch is one kernel call. The input may also have leading axes of its own.

    Args:
        shape: As in `eqx.nn.LayerNorm`. So are `eps`, `use_weight`, `use_bias` and `dtype`.
        policy: Gives the dtypes of the parameters and of the result.
        implementation: As in `jaxops.layer_norm`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops.eqx
        >>> jaxops.eqx.LayerNorm(2, policy="c=bf16")(jnp.array([1000.0, 1002.0]))
        Array([-1, 1], dtype=bfloat16)
    """

    policy: Policy | None = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: Any = None,
        *,
        elementwise_affine: bool | None = None,
        policy: Any = None,
        implementation: str | None = None,
    ) -> None:
        self.policy = layers.optional_policy(policy)
        self.implementation = layers.checked_implementation(implementation)
        dtype = layers.policy_dtype(self.policy, "param_dtype", "dtype", dtype)
        super().__init__(
            shape,
            checked_epsilon(eps, "eps"),
            use_weight,
            use_bias,
            dtype,
            elementwise_affine=elementwise_affine,
        )

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _normalised(rule.LayerNorm, self, x, state)
