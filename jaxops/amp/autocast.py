"""`autocast`: mixed precision for a function that knows nothing of it."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxops import compat, validate
from jaxops.amp.interpreter import interpret
from jaxops.amp.rules import checked_rules
from jaxops.dtypes import BFLOAT16, FLOAT16
from jaxops.policy import compute_dtype
from jaxops.settings import FULL_PRECISION_SCOPE, current_settings
from jaxops.tracing import trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FIRST_CUDA_CAPABILITY = {FLOAT16: (5, 3), BFLOAT16: (8, 0)}


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Autocast leaves this region in the dtypes that it is written in. It also works as a decorator.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> def product(x):
        ...     with jaxops.full_precision():
        ...         return x @ x
        >>> jaxops.autocast(product, "c=bf16")(jnp.array([1.0, 16]))
        Array(257., dtype=float32)
    """
    with jax.named_scope(FULL_PRECISION_SCOPE):
        yield


def _runs(device: Any, dtype: np.dtype) -> bool:
    if device.platform == "tpu":
        return dtype != FLOAT16
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return not dot or (int(major), int(minor)) >= _FIRST_CUDA_CAPABILITY[dtype]


def _default_device() -> Any:
    default = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    return jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default


def autocast(
    fn: Callable[Arguments, Result],
    policy: Any,
    *,
    level: str = "O1",
    promote: bool = True,
    low: Iterable[str] = (),
    full: Iterable[str] = (),
    fuse: bool = False,
) -> Callable[Arguments, Result]:
    """Returns `fn` with its products and convolutions, forward and backward, in the policy's compute dtype.

    Outputs keep `fn`'s own dtypes. Gradients of float32 inputs are accumulated and returned in float32.

    Args:
        fn: A JAX function, traced as by `jax.jit`. Arguments and results that aren't arrays stay static.
        policy: A `Policy`, a `jmp.Policy` or a string such as "c=bf16", which means "compute in bfloat16".
            Only the compute dtype matters.
        level: "OD" runs everything else in float32. "O1" runs sensitive ops, such as exp and sums, in
            float32, and the rest at their widest input. "O2" treats float32 inputs as half too, and keeps
            only look-ups and scatters in float32.
        promote: Whether an op on mixed inputs goes up to float32. Otherwise it goes down.
        low: More ops to run in the compute dtype, by their primitives' names, as `explain` shows them.
        full: More ops to run in float32.
        fuse: Whether to replace dense layers, gated activations and gated MLPs with `linear`, `gated` and
            `gated_mlp`, even under a float32 policy. `explain` lists what was fused, or nearly was.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> loss = jaxops.autocast(lambda w, x: (x @ w).sum(), "c=bf16")
        >>> w, x = jnp.ones((1, 1)), jnp.array([[256.0], [1.001]])
        >>> jax.grad(loss)(w, x)  # x was rounded to bfloat16. The gradient was not.
        Array([[257.]], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function; got {fn!r}")
    dtype, fuse = compute_dtype(policy), validate.flag("fuse", fuse)
    unfused = checked_rules(dtype, level, promote, low, full)

    # A callable module's attributes stay where they are, or its parameters would be copied here.
    @functools.wraps(fn, updated=())
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        rules = dataclasses.replace(unfused, fusion=current_settings(None) if fuse else None)
        if not rules.casts and not fuse:
            return fn(*args, **kwargs)
        if rules.casts and not _runs(device := _default_device(), dtype):
            message = f"{device.device_kind} can't compute in {dtype}, so autocast falls back to float32"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return fn(*args, **kwargs)
        with compat.inspectable_calls():
            traced = trace(fn, args, kwargs)
            results = interpret(rules, traced.jaxpr, [rules.argument(array) for array in traced.inputs])
        return traced.rebuild(
            [result.like(aval) for result, aval in zip(results, traced.jaxpr.out_avals, strict=True)]
        )

    return wrapped
