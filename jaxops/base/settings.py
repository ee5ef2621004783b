"""`config`: the settings that ops read once, when they are called."""

import contextlib
import dataclasses
import os
from typing import Any

import jax

from jaxops.base import validate
from jaxops.base.contexts import Context
from jaxops.base.tuning_file import Tuning, from_environment, read

IMPLEMENTATIONS = ("xla", "ffi", "pallas_gpu", "pallas_tpu", "cudnn")
# The named scope that autocast leaves alone.
FULL_PRECISION_SCOPE = "jaxops_full_precision"


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: str | None = None
    interpret: bool = False
    forward_mode: bool = False
    tuning: Tuning | None = None
    heeds_environment: bool = True  # Until `config` is given a tuning file, or None.
    skipped_kernels: int = 0  # Of a named implementation's, so that `tune` can reach its second best.


# A user context, unlike a context variable, is part of jit's cache key.
_current = jax.make_user_context(Settings())
_INHERIT: Any = object()


def _implementation(name: str | None) -> str | None:
    return None if name is None else validate.one_of("implementation", name, IMPLEMENTATIONS)


def _changing(changes: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return _current(dataclasses.replace(_current.value, **changes))


def config(
    implementation: str | None = _INHERIT,
    interpret: bool = _INHERIT,
    forward_mode: bool = _INHERIT,
    tuning: str | os.PathLike[str] | None = _INHERIT,
) -> Context:
    """Sets how the ops called inside run. Jitted functions are traced again when it changes.

    An argument left out keeps its value from the enclosing `config`, or else its default.

    A backward follows the setting of its forward. The file that `JAXOPS_TUNING` names is read once, at the
    first op, and one that is given here is read now.

    Args:
        implementation: Used by ops that are not given one. The default, None, picks the best.
        interpret: Run Pallas kernels in their interpreters. Other implementations ignore it. Default False.
        forward_mode: Allow `jax.jvp` and `jax.jacfwd`, which a `jax.custom_vjp` forbids. Derivatives are
            then computed by XLA, in float32. Default False.
        tuning: The path of a file from `python -m jaxops tune --output FILE`, whose winners become the
            default implementations, or None for no file. The default is `JAXOPS_TUNING`. A broken file
            raises a `ValueError`. One from another device or version warns, and is ignored.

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
    if tuning is not _INHERIT:
        changes |= {"tuning": None if tuning is None else read(tuning), "heeds_environment": False}
    return Context(_changing, (changes,))


def using_kernel(name: str) -> Context:
    """Runs the kernel that a tuning file knows by this name."""
    implementation, _, place = name.partition(":")
    changes = {"implementation": implementation, "skipped_kernels": int(place or 1) - 1}
    return Context(_changing, (changes | {"tuning": None, "heeds_environment": False},))


def current_settings(implementation: str | None) -> Settings:
    """The settings for one call. They travel with it: its rules are traced outside the `with` block."""
    settings = _current.value
    if settings.heeds_environment and (tuning := from_environment()):
        settings = dataclasses.replace(settings, tuning=tuning)
    if implementation is None:
        return settings
    return dataclasses.replace(settings, implementation=_implementation(implementation))
