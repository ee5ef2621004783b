"""Notices that `mixed_precision` has been put inside an Optax wrapper that defeats it.

Optax tells a transformation nothing of what surrounds it, so this reads the wrappers' names off the stack.
"""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxops.amp.loss_scale import DynamicLossScale, LossScale
from jaxops.optim.state import states_in
from jaxops.sources import warn_user

_CHAIN = "Put the whole chain inside: mixed_precision(optax.chain(optax.clip_by_global_norm(1.0), optimizer))"
_EVERY = "Accumulate with mixed_precision(optimizer, every=k), or use mixed_precision(optax.MultiSteps(...))"


def _wrappers() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name of each Optax function on the stack, and its variables."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname.partition(".")[0], frame.f_locals


def _scales(scale: LossScale) -> bool:
    bounds = [getattr(scale, name, 1) for name in ("loss_scale", "min_loss_scale", "max_loss_scale")]
    return any(isinstance(bound, jax.core.Tracer) or np.asarray(bound) != 1 for bound in bounds)


def _commutes_with_scaling(update: Any, state: Any, gradients: Any) -> bool:
    """Whether a step is linear in the gradients and reads nothing else, as a mask or a factor is."""
    if jax.tree.leaves(state):
        return False

    def step(gradients: Any) -> Any:
        return update(gradients, state, None)[0]

    try:
        jax.eval_shape(lambda x: jax.linear_transpose(step, x)(step(x)), gradients)
    except Exception:  # JAX has many ways to refuse a function that isn't linear.
        return False
    return True


def _check_chain(variables: Mapping[str, Any], gradients: Any, scale: LossScale, rounds: bool) -> None:
    states = variables.get("state", ())
    states = list(states.values() if isinstance(states, Mapping) else states)
    ours = [place for place, state in enumerate(states) if states_in(state)]
    if not ours:
        return
    updates = variables.get("update_fns") or [step.update for _, step in variables.get("transforms", ())]
    # Another of ours, under a mask, unscales its own share of the gradients.
    earlier = zip(updates[: ours[0]], states, strict=False)
    if _scales(scale) and not all(_commutes_with_scaling(*step, gradients) for step in earlier):
        raise ValueError(
            "mixed_precision must be outermost: the steps before it in this optax.chain, such as clipping, "
            f"get gradients that are still multiplied by the loss scale. {_CHAIN}"
        )
    if rounds and ours[-1] < len(states) - 1:
        warn_user(
            "mixed_precision should be outermost: the steps after it in this optax.chain change updates "
            f"that were already rounded to 16 bits, so small ones are lost. {_CHAIN}"
        )


def check_placement(gradients: Any, scale: LossScale, rounds: bool) -> None:
    """Raises where steps are sure to go wrong, and warns where they may.

    Args:
        gradients: Those that reached `update`.
        scale: The first loss scale.
        rounds: Whether any parameter has 16 bits.
    """
    is_dynamic = isinstance(scale, DynamicLossScale)
    for name, variables in _wrappers():
        if name in ("chain", "named_chain"):
            _check_chain(variables, gradients, scale, rounds)
        elif name == "MultiSteps":
            message = (
                "mixed_precision must be outermost: optax.MultiSteps around it never recovers from a "
                f"gradient that overflows. {_EVERY}"
            )
            if is_dynamic:
                raise ValueError(message)
            warn_user(message)
        elif name == "apply_if_finite" and is_dynamic:
            raise ValueError(
                "mixed_precision must be outermost: optax.apply_if_finite around it hides overflows from "
                "the loss scale. Leave it out, since mixed_precision(optimizer) skips those steps itself"
            )
        elif name == "lookahead" and rounds:
            raise ValueError(
                "mixed_precision must be outermost: optax.lookahead around it moves 16-bit weights without "
                "their master weights. Put it inside: mixed_precision(optax.lookahead(optimizer, ...))"
            )
