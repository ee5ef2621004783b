"""`jaxops.nnx.autocast`."""

from typing import Any

from jaxops.amp.autocast import autocast as any_autocast


def autocast(*arguments: Any, **options: Any) -> Any:
    """`jaxops.autocast` by another name. It keeps what a function does to modules, such as drawing keys.

    It works inside and outside `nnx.jit`, `nnx.grad` and NNX's other transforms.

    Args:
        *arguments: The function and the policy, or only the policy for a decorator. The function takes its
            modules, `Rngs` and `Variable`s as arguments. A module, one of its methods, or a
            `functools.partial` that holds it will do too.
        **options: Those of `jaxops.autocast`, such as `level` and `fuse`.

    Returns:
        A function with the same arguments and results.

    Example:
        >>> import jax.numpy as jnp, jaxops.nnx
        >>> from flax import nnx
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> _ = jaxops.nnx.autocast(norm, "c=bf16")(jnp.array([[2.0], [4.0]]))
        >>> norm.mean[...]
        Array([1.5], dtype=float32)
    """
    return any_autocast(*arguments, **options)
