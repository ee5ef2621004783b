"""Everything that differs between the supported versions of JAX, or that JAX keeps private."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import core as private_core
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval


def register_dead_code_rule(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]
) -> None:
    # JAX 0.12.1 passes the live inputs between the two, which matter only to primitives that take refs.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def vmapped_mesh_axes() -> frozenset[Hashable]:
    """The Explicit mesh axes that an enclosing `vmap` runs over. `shard_map` refuses them."""
    return private_core.get_axis_env().explicit_mesh_axis_names


def contract(a: Array, b: Array, axes: tuple[Sequence[int], Sequence[int]], **options: Any) -> Array:
    """`lax.dot_general` without batch axes.

    Before 0.12.1, XLA's CPU back end fails at run time on a bfloat16 product with a float32 result if both
    operands end up transposed, as they do when it folds a neighbouring transpose into the product.
    """

    def dot(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, (axes, ((), ())), **options)

    def isolated(a: Array, b: Array) -> Array:
        if a.ndim - 1 not in axes[0] and 0 not in axes[1]:
            return dot(a.astype(jnp.float32), b.astype(jnp.float32))
        return lax.optimization_barrier(dot(*lax.optimization_barrier((a, b))))

    if a.dtype != jnp.bfloat16 or jax.__version_info__ >= (0, 12, 1):
        return dot(a, b)
    return lax.platform_dependent(a, b, cpu=isolated, default=dot)
