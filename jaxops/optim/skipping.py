"""Decides whether a step is skipped, and skips it without a copy of the optimizer's state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops.amp.loss_scale import LossScale
from jaxops.amp.trees import all_finite, select_tree
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ir import jaxprs
from jaxops.ir.tracing import trace

# Below this many elements in all, a second check takes longer to compile than it saves.
_LARGE = 2**20


@jax.jit
def finite_once_unscaled(gradients: list[Array], scale: LossScale) -> Array:
    def exactly() -> Array:
        return all_finite(scale.unscale(gradients))

    def by_sums_first() -> Array:
        # On a CPU, XLA sums these dtypes four times as fast as it checks them. A finite sum proves that its
        # terms are finite. One that isn't may only have overflowed.
        apart = lax.optimization_barrier(gradients)  # Or the optimizer shares the casts, through memory.
        sums = [x.astype(FLOAT32).sum() if x.dtype in (BFLOAT16, FLOAT32) else x for x in apart]
        proven = all_finite(sums) & (scale.loss_scale >= 1)
        return lax.cond(proven, lambda: proven, lambda: proven | exactly())

    if sum(x.size for x in gradients if x.dtype in (BFLOAT16, FLOAT32)) < _LARGE:
        return exactly()
    return lax.platform_dependent(cpu=by_sums_first, default=exactly)


def update_if(applies: Array, update: Callable[[], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
    """`update()` gives changes and a new state. Unless it applies, the state is `state` and the changes junk.

    Each new array of the state is selected as soon as it is computed, and the changes are computed from what
    was selected. If they read the unselected array, XLA would have to keep both. Unlike a `cond`, this also
    suits `vmap`, collectives in the optimizer, and changes that are applied later.
    """
    if not isinstance(applies, jax.core.Tracer):
        changes, new_state = update()
        return changes, select_tree(applies, new_state, state)

    traced = trace(update, (), {})
    outputs = traced.jaxpr.jaxpr.outvars
    # The tree of results, with each array's variable in its place.
    _, variables = traced.rebuild(outputs)
    old_values: dict[int, Any] = {}
    jax.tree.map(lambda variable, old: old_values.setdefault(id(variable), old), variables, state)
    selected: set[tuple[int, int]] = set()

    def select_early(variable: Any, new: Array) -> Array:
        if (old := old_values.get(id(variable))) is None:
            return new
        chosen = jnp.where(applies, new, old)
        if jax.typeof(chosen) != jax.typeof(new):  # The steps that follow were traced for this type.
            return new
        selected.add((id(variable), id(old)))
        return chosen

    def run(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return list(map(select_early, eqn.outvars, jaxprs.bind(eqn, operands)))

    def select_late(variable: Any, new: Any, old: Any) -> Any:
        return new if (id(variable), id(old)) in selected else select_tree(applies, new, old)

    changes, new_state = traced.rebuild(jaxprs.evaluate(traced.jaxpr, [], run))
    return changes, jax.tree.map(select_late, variables, new_state, state)
