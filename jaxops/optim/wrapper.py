"""`mixed_precision`: unscales, checks, accumulates and rounds around an Optax optimizer."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.amp.loss_scale import LossScale, adjusted_and_marked, as_loss_scale
from jaxops.amp.trees import select_tree
from jaxops.base import validate
from jaxops.base.dtypes import FLOAT32, rounded_in_float32
from jaxops.ops.arithmetic import stochastic_round
from jaxops.optim import weights
from jaxops.optim.placement import marked_if_rounded, marked_if_scaled
from jaxops.optim.skipping import finite_once_unscaled, update_if
from jaxops.optim.state import MixedPrecisionState, counted
from jaxops.optim.trees import check_optimizer, fast_part, like_params, trained_part
from jaxops.optim.weights import NO_CHANGE, is_float, is_half

# Makes what the caller wants of a parameter, from whether the step applies, the parameter, the inner
# optimizer's change and, unless that can simply be added, the float32 value to land on.
Finish = Callable[[Array, Any, Array, Array | None], Array]


def _as_update(applies: Array, param: Any, change: Array, target: Array | None) -> Array:
    if target is not None:
        change = weights.change_towards(rounded_in_float32(target, param.dtype), param)
    return jnp.where(applies, change, NO_CHANGE)


def _as_param(applies: Array, param: Any, change: Array, target: Array | None) -> Array:
    new = param + change if target is None else target
    return jnp.where(applies, jnp.asarray(new, jnp.result_type(param)), param)


def _no_update(gradient: Any) -> Array:
    """For a frozen leaf or an integer. It isn't float32, which Equinox would turn the parameter into."""
    return jnp.full_like(gradient, NO_CHANGE) if is_float(gradient) else jnp.zeros(gradient.shape, np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class MixedPrecision:
    inner: Any
    first_scale: LossScale
    has_master: bool
    every: int
    axis_name: Hashable | None
    seed: int
    frozen: Any

    def init(self, params: Any) -> MixedPrecisionState:
        return self.state_for(trained_part(params, self.frozen, must_match=True))

    def state_for(self, trained: Any) -> MixedPrecisionState:
        wide = jax.tree.map(weights.widened, trained)
        master = jax.tree.map(
            lambda p: p.astype(FLOAT32) if self.has_master and is_half(p) else None, trained
        )
        accumulated = jax.tree.map(jnp.zeros_like, fast_part(wide)) if self.every > 1 else None
        # Each leaf has a buffer of its own, so that the state can be donated.
        counts = jnp.zeros((), np.int32), jnp.zeros((), np.int32)
        scale = jax.tree.map(jnp.array, self.first_scale)
        return MixedPrecisionState(scale, *counts, self.inner.init(wide), master, accumulated)

    def update(
        self, gradients: Any, state: MixedPrecisionState, params: Any = None, **extra: Any
    ) -> tuple[Any, MixedPrecisionState]:
        if params is None and (not self.has_master or jax.tree.leaves(_checked(state).master)):
            raise ValueError("update needs params to round half-precision weights; got params=None")
        gradients = marked_if_scaled(gradients, self.first_scale)
        updates, state = self._step(gradients, state, params, extra, _as_update)
        return jax.tree.map(
            lambda gradient, update: _no_update(gradient) if update is None else update,
            like_params(gradients, params),
            marked_if_rounded(updates, params),
        ), state

    def apply(
        self, gradients: Any, state: MixedPrecisionState, params: Any, **extra: Any
    ) -> tuple[Any, MixedPrecisionState]:
        """The new parameters, with None for those that aren't trained."""
        return self._step(gradients, state, params, extra, _as_param)

    def _on_every_device(self, holds: Array) -> Array:
        return holds if self.axis_name is None else lax.pmin(holds.astype(np.int32), self.axis_name) == 1

    def _step(
        self, gradients: Any, state: MixedPrecisionState, params: Any, extra: dict[str, Any], finish: Finish
    ) -> tuple[Any, MixedPrecisionState]:
        gradients = trained_part(gradients, self.frozen)
        finite = finite_once_unscaled(jax.tree.leaves(gradients), _checked(state).loss_scale)
        finite = self._on_every_device(finite)
        skipped, steps = counted(state, finite)
        applies = finite & (steps % self.every == 0)

        unscaled, accumulated = state.loss_scale.unscale(jax.tree.map(weights.widened, gradients)), None
        if self.every > 1:
            unscaled = jax.tree.map(lambda total, new: total + new / self.every, state.accumulated, unscaled)
            unscaled = select_tree(finite, unscaled, state.accumulated)
            accumulated = jax.tree.map(lambda total: jnp.where(applies, 0, total), unscaled)

        wide = None
        if params is not None:
            wide = weights.weights_of(trained_part(params, self.frozen), state.master, self._on_every_device)
        changes, inner = update_if(
            applies, lambda: self.inner.update(unscaled, state.inner, wide, **extra), state.inner
        )
        if params is None:
            results = jax.tree.map(lambda change: finish(applies, None, change, None), changes)
            master = state.master
        else:
            structure: Any = jax.tree.structure(params)
            leaves = (structure.flatten_up_to(tree) for tree in (params, wide, state.master, changes))
            pairs = list(self._finished(zip(*leaves, strict=True), applies, steps, finish))
            results, master = (structure.unflatten(pair[part] for pair in pairs) for part in (0, 1))
        scale = adjusted_and_marked(state.loss_scale, finite)
        return results, MixedPrecisionState(scale, skipped, steps, inner, master, accumulated)

    def _finished(
        self, leaves: Iterator[tuple[Any, ...]], applies: Array, steps: Array, finish: Finish
    ) -> Iterator[tuple[Array | None, Array | None]]:
        """Each parameter's result and new master."""
        for index, (param, weight, master, change) in enumerate(leaves):
            if change is None:
                yield None, master
            elif master is None and not is_half(param):
                yield finish(applies, param, change, None), None
            elif self.has_master:
                master = jnp.where(applies, weight + change, weight if master is None else master)
                yield finish(applies, param, change, master), master
            else:
                key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), steps), index)
                target = weight + change
                if is_half(param):
                    target = stochastic_round(target, param.dtype, key=key).astype(FLOAT32)
                yield finish(applies, param, change, target), None


def _checked(state: Any) -> MixedPrecisionState:
    if not isinstance(state, MixedPrecisionState):
        raise TypeError(f"state must come from this optimizer's init; got {type(state).__name__}")
    return state


def mixed_precision(
    optimizer: Any,
    *,
    loss_scale: Any = None,
    rounding: str = "master",
    every: int = 1,
    axis_name: Hashable | None = None,
    seed: int = 0,
    frozen: Any = (),
) -> Any:
    """Wraps an Optax optimizer so that it takes scaled gradients and works in float32.

    Each step unscales in float32, checks for non-finite values, accumulates, runs `optimizer` on float32
    weights, and rounds to the parameters' dtypes. A non-finite gradient changes nothing but the scale and
    `skipped`. Take steps with `apply_gradients`, or with `update`, whose updates are float32 so that
    `optax.apply_updates` lands on the rounded weights.

    Only a weight that shrinks more than 4,000-fold in one step can miss that landing, by a float32 rounding
    of its old value. A master weight follows its parameter: it survives a cast to another dtype, and takes
    the new value of an element that you change in any other way. Steps work under `vmap`, `scan` and
    `shard_map`.

    Args:
        optimizer: The whole optimizer, clipping included. `mixed_precision` goes outermost, and
            `apply_gradients` checks that it does.
        loss_scale: A loss scale, a number for a static one, "dynamic", or None for no scaling. Differentiate
            `state.loss_scale.scale(loss)`.
        rounding: For half parameters. "master" keeps float32 copies. "stochastic" keeps none, and rounds each
            step at random, without bias.
        every: Step once for every so many finite gradients, with their mean.
        axis_name: The mapped axis, or axes, whose devices must all skip a step if one does. Averaging the
            gradients across it is left to the caller.
        seed: For stochastic rounding.
        frozen: Parameters that never change. They get no master weights and no optimizer state, and their
            gradients are ignored. It takes regular expressions or a function of paths, as `keep_full` does
            in `Policy`, or a tree of booleans like the parameters.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose state is a `MixedPrecisionState`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops, optax
        >>> optimizer = jaxops.optim.mixed_precision(optax.sgd(0.25), loss_scale=1024)
        >>> w = jnp.ones(1, jnp.float16)
        >>> state = optimizer.init(w)
        >>> gradient = jax.grad(lambda w: state.loss_scale.scale(w.sum()))(w)
        >>> updates, state = optimizer.update(gradient, state, w)
        >>> optax.apply_updates(w, updates)
        Array([0.75], dtype=float16)
    """
    import optax  # An optional dependency.

    check_optimizer(optimizer)
    if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
        raise ValueError(f"every must be a whole number above 0; got {every!r}")
    has_master = validate.one_of("rounding", rounding, ("master", "stochastic")) == "master"
    inner, first_scale = optax.with_extra_args_support(optimizer), as_loss_scale(loss_scale)
    frozen = list(frozen) if isinstance(frozen, Iterator) else frozen  # It is read at every step.
    wrapper = MixedPrecision(inner, first_scale, has_master, every, axis_name, seed, frozen)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)
