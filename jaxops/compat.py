"""Everything that differs between the supported versions of JAX, or that JAX keeps private."""

from collections.abc import Callable, Hashable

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
