"""Flax NNX's dense layers, on our ops."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from flax import nnx
from flax.typing import PrecisionLike
from jax import Array

from jaxops.base.packed import is_packed
from jaxops.ops import layers
from jaxops.ops.gated import gated_mlp
from jaxops.ops.linear import linear
from jaxops.policy import Policy
from jaxops.recipe import Recipe, checked_recipe

_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


def host_options(policy: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a Flax layer, with a policy spelled as its two dtypes."""
    for hook in ("dot_general", "promote_dtype"):
        if hook in options:
            raise TypeError(f"our kernels do the casts and the sums, so {hook} can't be {options[hook]!r}")
    policy = layers.optional_policy(policy)
    dtypes = {
        argument: layers.policy_dtype(policy, role, argument, options.get(argument))
        for argument, role in (("dtype", "compute_dtype"), ("param_dtype", "param_dtype"))
    }
    return {name: value for name, value in {**options, **dtypes}.items() if value is not None}


def _weight(layer: nnx.Linear) -> Any:
    stored = layer.kernel.get_value()
    return stored if is_packed(stored) else layer.kernel[...]


def _call_options(layer: nnx.Linear) -> dict[str, Any]:
    policy = None if layer.dtype is None else Policy(layer.dtype, layer.dtype, layer.dtype)
    return {"policy": policy, "precision": layer.precision}


class Linear(nnx.Linear):
    """`nnx.Linear` on `jaxops.linear`, with the same parameters and initial values.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's.
        activation: Fused with the matmul and the bias, as in `jaxops.linear`. So are `quantize` and
            `implementation`.
        policy: Another way to give `param_dtype` and `dtype`.
        **options: Those of `nnx.Linear`, such as `rngs`, except `dot_general` and `promote_dtype`.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> layer = jaxops.nnx.Linear(4, 4, activation="gelu", dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        >>> layer.kernel.dtype, layer(jnp.ones((2, 4))).dtype
        (dtype('float32'), dtype(bfloat16))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: str | None = None,
        policy: Any = None,
        quantize: str | Recipe | None = None,
        implementation: str | None = None,
        **options: Any,
    ) -> None:
        self.activation = layers.checked_activation(activation, optional=True)
        self.quantize = checked_recipe(quantize)
        self.implementation = layers.checked_implementation(implementation)
        super().__init__(in_features, out_features, **host_options(policy, options))

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel = _weight(self)
        return linear(
            layers.promoted_input(inputs, kernel),
            kernel,
            None if self.bias is None else self.bias[...],
            activation=self.activation,
            out_dtype=self.preferred_element_type,
            out_sharding=out_sharding,
            quantize=self.quantize,
            implementation=self.implementation,
            **_call_options(self),
        )


class GatedMLP(nnx.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` on `jaxops.gated_mlp`.

    The projections are `nnx.Linear`s without biases, which hold the parameters.

    Only their weights are read, so it raises if one is replaced by a layer with a bias or of another class,
    such as a LoRA layer. `jaxops.eqx.GatedMLP` does too.

    Args:
        in_features: The size of the input's last axis.
        hidden_features: The size of the gate's.
        out_features: The size of the output's. By default, `in_features`.
        activation: As in `jaxops.gated_mlp`. So are `quantize` and `implementation`.
        policy: Another way to give `param_dtype` and `dtype`.
        out_kernel_init: For `down_proj`, if it differs from `kernel_init`.
        out_kernel_metadata: For `down_proj`, whose hidden axis comes first. `kernel_metadata` is the others'.
        rngs: As in `nnx.Linear`. So are the other arguments.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> mlp = jaxops.nnx.GatedMLP(4, 4, policy="c=bf16", rngs=nnx.Rngs(0))
        >>> mlp.down_proj.kernel.dtype, mlp(jnp.ones((2, 4))).dtype
        (dtype('float32'), dtype(bfloat16))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "silu",
        policy: Any = None,
        quantize: str | Recipe | None = None,
        implementation: str | None = None,
        dtype: Any = None,
        param_dtype: Any = None,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),  # noqa: B008
        out_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Mapping[str, Any] = _NO_OPTIONS,
        out_kernel_metadata: Mapping[str, Any] = _NO_OPTIONS,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = layers.checked_activation(activation, optional=False)
        self.quantize = checked_recipe(quantize)
        self.implementation = layers.checked_implementation(implementation)
        dtypes = host_options(policy, {"dtype": dtype, "param_dtype": param_dtype})

        def projection(inputs: int, outputs: int, init: Any, metadata: Mapping[str, Any]) -> nnx.Linear:
            options: dict[str, Any] = dtypes | {"kernel_init": init, "kernel_metadata": metadata}
            return nnx.Linear(inputs, outputs, use_bias=False, precision=precision, rngs=rngs, **options)

        out_features = in_features if out_features is None else out_features
        self.gate_proj = projection(in_features, hidden_features, kernel_init, kernel_metadata)
        self.up_proj = projection(in_features, hidden_features, kernel_init, kernel_metadata)
        self.down_proj = projection(
            hidden_features, out_features, out_kernel_init or kernel_init, out_kernel_metadata
        )

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernels = [_weight(layer) for layer in layers.projections(self, nnx.Linear)]
        return gated_mlp(
            layers.promoted_input(inputs, kernels[0]),
            *kernels,
            activation=self.activation,
            out_sharding=out_sharding,
            quantize=self.quantize,
            implementation=self.implementation,
            **_call_options(self.gate_proj),
        )
