"""Policies for `jax.checkpoint`. JAX's own can't see the product inside a kernel."""

from typing import Any

from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.kernels.linear_stages import LinearForward
from jaxops.ops.gated_mlp_rule import GatedMlp
from jaxops.ops.linear import Linear


def linear_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves the products of `linear` and `gated_mlp`, so that the backward doesn't multiply again.

    Example:
        >>> import jax, jaxops
        >>> jax_policies = jax.checkpoint_policies
        >>> all_products = jax_policies.save_from_both_policies(
        ...     jaxops.checkpoint_policies.linear_saveable, jax_policies.dots_saveable
        ... )
        >>> layer = jax.checkpoint(jaxops.linear, policy=all_products)
    """
    if primitive is kernel_p:
        return isinstance(params["call"].stage, LinearForward)
    return primitive is op_p and isinstance(params["call"].op, Linear | GatedMlp)
