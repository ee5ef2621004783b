"""`config`: the settings that ops read once, when they are called."""

import contextlib
import dataclasses
from typing import Any

import jax

from jaxops import validate
from jaxops.contexts import Context

IMPLEMENTATIONS = ("xla", "ffi", "pallas_gpu", "pallas_tpu", "cudnn")
# The named scope that autocast leaves alone.
FULL_PRECISION_SCOPE = "jaxops_full_precision"


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: str | None = None
    interpret: bool = False
    forward_mode: bool = False


# A user context, unlike a context variable, is part of jit's cache key.
_current = jax.make_user_context(Settings())
_INHERIT: Any = object()


def _implementation(name: str | None) -> str | None:
    return None if name is None else validate.one_of("implementation", name, IMPLEMENTATIONS)


def _changing(changes: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return _current(dataclasses.replace(_current.value, **changes))


def config(
    implementation: str | None = _INHERIT, interpret: bool = _INHERIT, forward_mode: bool = _INHERIT
) -> Context:
    """Sets how the ops called inside run. Jitted functions are traced again when it changes.

    An argument left out keeps its value from the enclosing `config`, or else its default.

    Args:
        implementation: Used by ops that are not given one. The default, None, picks the best.
        interpret: Run Pallas kernels in their interpreters. Other implementations ignore it. Default False.
        forward_mode: Allow `jax.jvp` and `jax.jacfwd`, which a `jax.custom_vjp` forbids. Derivatives are
            then computed by XLA, in float32. Default False.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> with jaxops.config(implementation="xla"):
        ...     jaxops.linear(jnp.ones((1, 3)), jnp.ones((3, 2)))
        Array([[3., 3.]], dtype=float32)
    """
    flags = {"interpret": interpret, "forward_mode": forward_mode}
    changes: dict[str, Any] = {
        name: validate.flag(name, value) for name, value in flags.items() if value is not _INHERIT
    }
    if implementation is not _INHERIT:
        changes["implementation"] = _implementation(implementation)
    return Context(_changing, (changes,))


def current_settings(implementation: str | None) -> Settings:
    """The settings for one call. They travel with it: its rules are traced outside the `with` block."""
    settings = _current.value
    if implementation is None:
        return settings
    return dataclasses.replace(settings, implementation=_implementation(implementation))
