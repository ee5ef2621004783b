"""`jaxops.nnx.apply_gradients`: a step of an `nnx.Optimizer`."""

from typing import Any

import jax
from flax import nnx

from jaxops import optim
from jaxops.base.nnx_objects import is_variable, without_variables


def apply_gradients(
    optimizer: nnx.Optimizer, model: Any, gradients: Any, *, if_skipped: Any = None, **extra: Any
) -> None:
    """`optimizer.update(model, gradients)`, by way of `jaxops.optim.apply_gradients`.

    Args:
        optimizer: An `nnx.Optimizer`, usually around `jaxops.optim.mixed_precision`.
        model: It is changed in place, as the optimizer is.
        gradients: From `nnx.grad`.
        if_skipped: A copy of some of the model's state from before the forward pass, such as
            `nnx.clone(nnx.state(model, nnx.BatchStat))`. If the step is skipped, the model goes back to it.
        **extra: Passed on to the Optax optimizer.

    Example:
        >>> import jax.numpy as jnp, jaxops, optax
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.optim.mixed_precision(optax.sgd(0.25)), wrt=nnx.Param)
        >>> gradients = nnx.grad(lambda model: model(jnp.ones(1)).sum())(model)
        >>> jaxops.nnx.apply_gradients(optimizer, model, gradients)
        >>> model.bias[...]
        Array([-0.25], dtype=bfloat16)
    """
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer must be an nnx.Optimizer; got {type(optimizer).__name__}")
    graph = optimizer.graph
    params, gradients = (nnx.state(tree, optimizer.wrt, graph=graph) for tree in (model, gradients))
    params, gradients, before, extra = without_variables((params, gradients, optimizer.opt_state, extra))
    params, after = optim.apply_gradients(optimizer.tx, gradients, before, params, **extra)
    if if_skipped is not None:
        now = _now(nnx.state(model, graph=graph), if_skipped)
        old = without_variables(if_skipped)
        nnx.update(model, optim.unless_skipped(now, old, before=before, after=after))
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(after, graph=graph))
    optimizer.step[...] += 1


def _now(state: Any, earlier: Any) -> Any:
    """The present values of what `earlier` holds."""
    present = dict(jax.tree.leaves_with_path(state, is_leaf=is_variable))

    def value(keys: Any, old: Any) -> Any:
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        if keys not in present:
            raise ValueError(f"if_skipped must be part of nnx.state(model); got an entry {name!r}")
        if is_variable(old) and present[keys] is old:
            raise ValueError(
                f"if_skipped holds the model's own Variable {name!r}, which the forward pass has already "
                "changed; pass a copy, such as nnx.clone(nnx.state(model, nnx.BatchStat))"
            )
        return without_variables(present[keys])

    return jax.tree.map_with_path(value, earlier, is_leaf=is_variable)
