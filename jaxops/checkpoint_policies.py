"""Policies for `jax.checkpoint`. JAX's own can't see the product inside a kernel."""

from typing import Any

from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p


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
        return params["call"].stage.as_product(avals) is not None
    return primitive is op_p and params["call"].op.is_saved_as_product
