"""Policies for `jax.checkpoint`, beside JAX's own."""

from typing import Any

from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.ops.linear.stages import LinearForward


def linear_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves the matmuls of `linear` and `gated_mlp`, so that the backward doesn't multiply again.

    JAX's `dots_saveable` saves those too, along with every other matmul.

    Example:
        >>> import jax, jaxops
        >>> layer = jax.checkpoint(jaxops.linear, policy=jaxops.checkpoint_policies.linear_saveable)
    """
    if primitive is kernel_p:
        return isinstance(params["call"].stage, LinearForward)
    return primitive is op_p and params["call"].op.is_saved_as_product
