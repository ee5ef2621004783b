"""Notices that `mixed_precision` has been put inside an Optax wrapper that defeats it.

Optax tells a transformation nothing of what surrounds it, so only `apply_gradients`, which is given the whole
optimizer, can check. It reads the wrappers' states, and the steps around ours in a trace of the update.
"""

from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxops.amp.loss_scale import DynamicLossScale, LossScale
from jaxops.base.sources import warn_user
from jaxops.ir import jaxprs
from jaxops.ir.jaxprs import Equation, Program, Var, live_equations, variables
from jaxops.ir.tracing import is_array, trace
from jaxops.optim.state import MixedPrecisionState, states_in
from jaxops.optim.weights import is_float, is_half

_CHAIN = "Put the whole chain inside: mixed_precision(optax.chain(optax.clip_by_global_norm(1.0), optimizer))"
_EVERY = "Accumulate with mixed_precision(optimizer, every=k), or use mixed_precision(optax.MultiSteps(...))"
_SCALED, _ROUNDED = "jaxops_scaled_gradient", "jaxops_rounded_update"


def _named(tree: Any, name: str) -> Any:
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, name) if is_float(leaf) else leaf, tree)


def marked_if_scaled(gradients: Any, scale: LossScale) -> Any:
    bounds = [getattr(scale, name, 1) for name in ("loss_scale", "min_loss_scale", "max_loss_scale")]
    scales = any(isinstance(bound, jax.core.Tracer) or np.asarray(bound) != 1 for bound in bounds)
    return _named(gradients, _SCALED) if scales else gradients


def marked_if_rounded(updates: Any, params: Any) -> Any:
    return _named(updates, _ROUNDED) if _rounds(params) else updates


def _rounds(params: Any) -> bool:
    return any(map(is_half, jax.tree.leaves(params)))


def _marks(program: Program, name: str) -> list[Equation]:
    return [eqn for eqn in program.eqns if eqn.primitive.name == "name" and eqn.params["name"] == name]


def _commutes_with_scaling(program: Program, gradients: list[Var], results: list[Var]) -> bool:
    """Whether the results are linear in the gradients and read nothing else, as under a mask or a factor."""
    steps = live_equations(program.eqns, results)
    read = {var for eqn in steps for var in variables(eqn.invars)}.union(results)
    if not read.isdisjoint(set(program.invars) - set(gradients)):
        return False
    part = Program(
        program.constvars, program.consts, [var for var in gradients if var in read], steps, results
    )

    def run(arrays: list[Any]) -> list[Any]:
        return jaxprs.evaluate(part, arrays, jaxprs.bind)

    try:
        jax.eval_shape(lambda x: jax.linear_transpose(run, x)(run(x)), [var.aval for var in part.invars])
    except Exception:  # JAX has many ways to refuse a function that isn't linear.
        return False
    return True


def _check_neighbours(optimizer: Any, gradients: Any, state: Any, params: Any, extra: dict[str, Any]) -> None:
    traced = trace(lambda *trees: optimizer.update(*trees, **extra)[0], (gradients, state, params), {})
    program = Program.of(traced.jaxpr)
    given = program.invars[: sum(map(is_array, jax.tree.leaves(gradients)))]
    scaled = variables(eqn.invars[0] for eqn in _marks(program, _SCALED))
    if scaled and not _commutes_with_scaling(program, list(given), scaled):
        raise ValueError(
            "mixed_precision must be outermost: the steps before it in this optax.chain, such as clipping, "
            f"get gradients that are still multiplied by the loss scale. {_CHAIN}"
        )
    rounded = {eqn.outvars[0] for eqn in _marks(program, _ROUNDED)}
    if any(not rounded.isdisjoint(variables(eqn.invars)) for eqn in program.eqns):
        warn_user(
            "mixed_precision should be outermost: the steps after it in this optax.chain change updates "
            f"that were already rounded to 16 bits, so small ones are lost. {_CHAIN}"
        )


def _inside(wrapper_state: type, state: Any) -> list[MixedPrecisionState]:
    nodes = jax.tree.leaves(
        state, is_leaf=lambda node: isinstance(node, (wrapper_state, MixedPrecisionState))
    )
    return states_in([node for node in nodes if isinstance(node, wrapper_state)])


def _any_is_dynamic(states: list[MixedPrecisionState]) -> bool:
    return any(isinstance(state.loss_scale, DynamicLossScale) for state in states)


def check_placement(optimizer: Any, gradients: Any, state: Any, params: Any, extra: dict[str, Any]) -> None:
    """Raises where steps are sure to go wrong, and warns where they may."""
    import optax  # An optional dependency.

    if _any_is_dynamic(_inside(optax.ApplyIfFiniteState, state)):
        raise ValueError(
            "mixed_precision must be outermost: optax.apply_if_finite around it hides overflows from "
            "the loss scale. Leave it out, since mixed_precision(optimizer) skips those steps itself"
        )
    if _inside(optax.LookaheadState, state) and _rounds(params):
        raise ValueError(
            "mixed_precision must be outermost: optax.lookahead around it moves 16-bit weights without "
            "their master weights. Put it inside: mixed_precision(optax.lookahead(optimizer, ...))"
        )
    if accumulated := _inside(optax.MultiStepsState, state):
        message = (
            "mixed_precision must be outermost: optax.MultiSteps around it never recovers from a "
            f"gradient that overflows. {_EVERY}"
        )
        if _any_is_dynamic(accumulated):
            raise ValueError(message)
        warn_user(message)
    elif states_in(state):
        _check_neighbours(optimizer, gradients, state, params, extra)
