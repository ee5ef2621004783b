"""jmp's helpers for trees of arrays."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.base.casts import cast_floats
from jaxops.base.paths import PathFilter
from jaxops.policy import half_dtype

Tree = TypeVar("Tree")


def cast_to_full(tree: Tree) -> Tree:
    """Casts the float arrays of a tree to float32."""
    return cast_floats(tree, jnp.float32)


def cast_to_half(tree: Tree, *, keep_full: PathFilter = ()) -> Tree:
    """Casts the float arrays of a tree to `half_dtype()`. `keep_full` is as in `Policy`."""
    return cast_floats(tree, half_dtype(), keep_full)


def all_finite(tree: Any) -> Array:
    """Whether no leaf has an inf or a NaN. Integers, keys and `float0` leaves are ignored."""
    leaves = [
        leaf
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact))
    ]
    return functools.reduce(jnp.logical_and, (jnp.isfinite(leaf).all() for leaf in leaves), jnp.array(True))


def select_tree(pred: ArrayLike, a: Tree, b: Tree) -> Tree:
    """`a` if the scalar `pred` is true, and otherwise `b`, leaf by leaf."""
    if jnp.shape(pred) != () or jnp.result_type(pred) != jnp.bool_:
        raise TypeError(f"pred must be one boolean; got {jnp.result_type(pred)} with shape {jnp.shape(pred)}")

    def select(x: Any, y: Any) -> Any:
        is_float0 = getattr(x, "dtype", None) == jax.dtypes.float0
        return x if x is y or is_float0 else jnp.where(pred, x, y)

    return jax.tree.map(select, a, b)
