"""What the layers of `jaxops.nnx` and `jaxops.eqx` share."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.base import validate
from jaxops.base.settings import current_settings
from jaxops.ops.activations import ACTIVATIONS
from jaxops.policy import Policy, get_policy


def require(module: str, extra: str) -> None:
    package, remedy = module.partition(".")[0], f"pip install 'jaxops[{extra}]'"
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"jaxops.{extra} needs {package}; install it with: {remedy}", name=package)
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError) as error:
        # The frameworks use JAX's private names, so a new JAX can break them until their next release.
        raise ImportError(
            f"jaxops.{extra} needs {module}, which fails to import with JAX {jax.__version__}: {error}. "
            f"Upgrade {package}, or install a JAX that it works with: {remedy}",
            name=module,
        ) from error


def checked_activation(activation: Any, *, optional: bool) -> Any:
    return None if optional and activation is None else validate.one_of("activation", activation, ACTIVATIONS)


def checked_implementation(implementation: str | None) -> str | None:
    """None stays None, so that the `config` around each call decides."""
    return None if implementation is None else current_settings(implementation).implementation


def policy_dtype(policy: Policy | None, role: str, argument: str, given: Any) -> Any:
    """The policy's dtype for a role, which the host's own argument for that role must not contradict."""
    if given is not None:
        validate.float_dtype(argument, given)
    if policy is None:
        return given
    if given is not None and jnp.dtype(given) != getattr(policy, role):
        raise ValueError(f"{argument}={jnp.dtype(given)} contradicts the {role} of policy {policy}")
    return getattr(policy, role)


def optional_policy(policy: Any) -> Policy | None:
    return None if policy is None else get_policy(policy)


def promoted_input(x: Any, weight: Array) -> Any:
    """The hosts' layers take integers and booleans, such as one-hot rows, in their weights' dtype."""
    is_exact = hasattr(x, "dtype") and jnp.isdtype(x.dtype, ("bool", "integral"))
    return x.astype(weight.dtype) if is_exact else x


def projections(mlp: Any, linear: type) -> Iterator[Any]:
    """`gated_mlp` reads only their weights, so whatever else a replaced projection does would be lost."""
    for name in ("gate_proj", "up_proj", "down_proj"):
        layer = getattr(mlp, name)
        has_bias = getattr(layer, "bias", None) is not None
        if type(layer) is not linear or has_bias:
            received = f"{type(layer)}{' with a bias' if has_bias else ''}"
            raise TypeError(f"{name} must be {linear} without a bias; got {received}")
        yield layer
