"""`apply_gradients`: one optimizer step, on whichever leaves of a model have gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.base.nnx_objects import is_module, is_variable, loaded_nnx, without_variables
from jaxops.base.paths import path_name
from jaxops.optim.placement import check_placement
from jaxops.optim.trees import check_optimizer, fast_part, like_params, trained_part
from jaxops.optim.weights import is_float
from jaxops.optim.wrapper import MixedPrecision

Params = TypeVar("Params")
State = TypeVar("State")
# Whether a key is a dictionary's or an attribute doesn't matter, so that an NNX State fits its module.
KeyPath = tuple[str, ...]


def _path(keys: Any) -> KeyPath:
    return tuple(path_name([key]) for key in keys)


def _by_path(tree: Any) -> dict[KeyPath, Any]:
    return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(without_variables(tree))}


def _filled(tree: Any, value: Callable[[KeyPath, Any], Any]) -> Any:
    """Maps over leaves with their paths, which are the same inside an NNX `Variable` as without one."""

    def fill(keys: Any, node: Any) -> Any:
        return jax.tree.map_with_path(lambda inner, leaf: value(_path(keys + inner[1:]), leaf), node)

    return jax.tree.map_with_path(fill, tree, is_leaf=is_variable)


def _check_gradients(gradients: dict[KeyPath, Any], params: dict[KeyPath, Any]) -> None:
    for path, gradient in gradients.items():
        name = "/".join(path)
        if path not in params:
            names = ["/".join(path) for path in params][:8]
            raise ValueError(
                f"there is a gradient for {name!r} but no such parameter; they start with {names}"
            )
        if np.shape(gradient) != np.shape(params[path]):
            raise ValueError(
                f"the gradient for {name!r} must have its parameter's shape, {np.shape(params[path])}; "
                f"got {np.shape(gradient)}"
            )


def _as_initialised(init: Callable[[Any], Any], state: Any, with_gradients: Any, params: Any) -> Any:
    """The part of the parameters that the state was made from, which may be more than has gradients."""
    if len(jax.tree.leaves(with_gradients)) == len(jax.tree.leaves(params)):
        return with_gradients

    def arrays(kind: type) -> Any:
        return jax.tree.map(
            lambda x: x if jnp.issubdtype(getattr(x, "dtype", object), kind) else None, params
        )

    structure: Any = jax.tree.structure(state)
    parts = with_gradients, arrays(jnp.inexact), arrays(jnp.number), trained_part(params, ())
    fitting = (part for part in parts if structure == jax.tree.structure(jax.eval_shape(init, part)))
    return next(fitting, with_gradients)


def _is_nnx_optimizer_state(state: Any) -> bool:
    variables = filter(is_variable, jax.tree.leaves(state, is_leaf=is_variable))
    return any(isinstance(variable, loaded_nnx().OptState) for variable in variables)


def apply_gradients(
    optimizer: Any, gradients: Any, state: State, params: Params, **extra: Any
) -> tuple[Params, State]:
    """Takes one optimizer step, in place of `optimizer.update` and `apply_updates`.

    Leaves keep their dtypes, and those with no gradient pass through. So `params` may be a whole Equinox or
    NNX model, or all of a Linen model's variables. Under `jit` the step works in place, if `params` and
    `state` are donated and are returned in the order in which they were passed.

    If `mixed_precision` is inside one of Optax's wrappers, this checks that the order is sound:

    - After any step of a chain but a mask or a factor, it raises if there is a loss scale. That step would
      see scaled gradients.
    - Before another step of a chain, it warns if there are half parameters. That step would change rounded
      updates, and lose the small ones.
    - Inside `MultiSteps`, whose accumulator would keep an overflow for good, it raises with a dynamic scale
      and otherwise warns.
    - Inside `apply_if_finite`, which would hide overflows, it raises with a dynamic scale.
    - Inside `lookahead`, which would move weights without their masters, it raises with half parameters.

    Args:
        optimizer: From `mixed_precision`, or any other Optax transformation.
        gradients: A tree like `params`, which may lack leaves or have None for them.
        state: The optimizer's state.
        params: The parameters.
        **extra: Passed on to the optimizer's `update`.

    Returns:
        The new parameters and state.

    Example:
        >>> import jax.numpy as jnp, jaxops, optax
        >>> optimizer = jaxops.optim.mixed_precision(optax.sgd(0.25))
        >>> params = {"w": jnp.ones(1, jnp.bfloat16), "name": "tiny"}
        >>> gradients = {"w": jnp.ones(1, jnp.bfloat16)}
        >>> params, state = jaxops.optim.apply_gradients(optimizer, gradients, optimizer.init(params), params)
        >>> params
        {'name': 'tiny', 'w': Array([0.75], dtype=bfloat16)}
    """
    check_optimizer(optimizer)
    if is_module(params) and not any(map(is_module, jax.tree.leaves(state, is_leaf=is_module))):
        # As a tree, a module holds a shared Variable twice, while its State holds it once.
        nnx = loaded_nnx()
        graphdef, variables = nnx.split(params)
        gradients = nnx.state(gradients) if is_module(gradients) else gradients
        variables, state = apply_gradients(optimizer, gradients, state, variables, **extra)
        return nnx.merge(graphdef, variables), state
    if _is_nnx_optimizer_state(state):
        gradients, bare_state, bare_params = without_variables((gradients, state, params))
        new, new_state = _step(optimizer, gradients, bare_state, bare_params, extra)
        new_values = _by_path(new_state)
        new_state = _filled(state, lambda path, _: new_values[path])
    else:
        new, new_state = _step(optimizer, gradients, state, params, extra)
    return _filled(params, new.get), new_state


def _step(
    optimizer: Any, gradients: Any, state: Any, params: Any, extra: dict[str, Any]
) -> tuple[dict[KeyPath, Any], Any]:
    """The parameters that have moved, and the new state."""
    gradients, old = like_params(gradients, params), _by_path(params)
    given = _by_path(gradients)
    if not any(map(is_float, given.values())):
        raise ValueError(f"gradients has no float array; got {gradients!r}")
    _check_gradients(given, old)
    moving = {path for path, gradient in given.items() if is_float(gradient) and is_float(old[path])}

    def gradient_or_zero(path: KeyPath, param: Any) -> Any:
        if path in moving:
            return given[path]
        return jnp.zeros_like(param) if is_float(param) else jnp.zeros(np.shape(param), np.int32)

    ours: Any = getattr(optimizer.update, "__self__", None)
    is_ours = isinstance(ours, MixedPrecision)
    init = (lambda part: ours.state_for(trained_part(part, ours.frozen))) if is_ours else optimizer.init
    part = _as_initialised(init, state, _filled(gradients, lambda path, _: old[path]), params)
    gradients = fast_part(_filled(part, gradient_or_zero))
    if is_ours:
        new, state = ours.apply(gradients, state, part, **extra)
    else:
        import optax  # An optional dependency.

        check_placement(optimizer, gradients, state, part, extra)
        updates, state = optimizer.update(gradients, state, part, **extra)
        new = optax.apply_updates(part, updates)
    return {path: value for path, value in _by_path(new).items() if path in moving}, state
