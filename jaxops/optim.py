"""Mixed-precision training for any Optax optimizer."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops import validate
from jaxops.amp.loss_scale import DynamicLossScale, LossScale, as_loss_scale
from jaxops.amp.trees import all_finite, select_tree
from jaxops.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.ops.arithmetic import stochastic_round


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`. Its fields are a stored format, which later releases will load.

    Attributes:
        loss_scale: The scale for the next step.
        skipped: How many calls had gradients that weren't finite.
        steps: How many other calls there were.
        inner: The wrapped optimizer's state.
        master: float32 weights, with None for parameters that need none.
        accumulated: The mean gradient so far, or None if `every` is 1.
    """

    loss_scale: LossScale
    skipped: Array
    steps: Array
    inner: Any
    master: Any
    accumulated: Any

    @property
    def keeps_its_dtypes(self) -> bool:
        """Tells a policy's casts to leave the state alone."""
        return True

    @property
    def stuck(self) -> Array:
        """Whether the last step overflowed and the scale is at its floor, so that it can't help."""
        scale = self.loss_scale
        if not isinstance(scale, DynamicLossScale):
            return jnp.array(False)
        return (scale.loss_scale <= scale.min_loss_scale) & (scale.counter == 0) & (self.skipped > 0)


def _is_half(leaf: Any) -> bool:
    return jnp.result_type(leaf) in (FLOAT16, BFLOAT16)


def _trainable(tree: Any) -> Any:
    """With half leaves in float32, and None for integers, keys and their `float0` gradients."""

    def widen(leaf: Any) -> Any:
        if not jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact):
            return None
        return leaf.astype(FLOAT32) if _is_half(leaf) else leaf

    return jax.tree.map(widen, tree)


def _overlay(base: Any, partial: Any) -> Any:
    """`partial`, with its None leaves taken from `base`."""
    return jax.tree.map(lambda below, above: below if above is None else above, base, partial)


def mixed_precision(
    optimizer: Any,
    *,
    loss_scale: Any = None,
    rounding: str = "master",
    every: int = 1,
    axis_name: Hashable | None = None,
    seed: int = 0,
) -> Any:
    """Wraps an Optax optimizer so that it takes scaled gradients and works in float32.

    Each update unscales in float32, checks for non-finite values, accumulates, runs `optimizer` on float32
    weights, and rounds to the parameters' dtypes. Updates are float32, so that `optax.apply_updates` lands on
    the rounded weights. A non-finite gradient changes nothing but the scale and `skipped`.

    Args:
        optimizer: The whole optimizer, clipping included.
        loss_scale: A loss scale, a number for a static one, "dynamic", or None for no scaling. Differentiate
            `state.loss_scale.scale(loss)`.
        rounding: For half parameters. "master" keeps float32 copies. "stochastic" keeps none, and rounds each
            step at random, without bias.
        every: Step once for every so many finite gradients, with their mean.
        axis_name: The mapped axis, or axes, whose devices must all skip a step if one does. Averaging the
            gradients across it is left to the caller.
        seed: For stochastic rounding.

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

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}"
        )
    if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
        raise ValueError(f"every must be a whole number above 0; got {every!r}")
    has_master = validate.one_of("rounding", rounding, ("master", "stochastic")) == "master"
    inner, first_scale = optax.with_extra_args_support(optimizer), as_loss_scale(loss_scale)

    def init(params: Any) -> MixedPrecisionState:
        weights = _trainable(params)
        master = jax.tree.map(lambda p: p.astype(FLOAT32) if has_master and _is_half(p) else None, params)
        accumulated = jax.tree.map(jnp.zeros_like, weights) if every > 1 else None
        # Each leaf has a buffer of its own, so that the state can be donated.
        counts = jnp.zeros((), np.int32), jnp.zeros((), np.int32)
        return MixedPrecisionState(
            jax.tree.map(jnp.array, first_scale), *counts, inner.init(weights), master, accumulated
        )

    def half_update(index: int, param: Array, weight: Array, steps: Array) -> Array:
        if has_master:
            # XLA may skip a cast to 16 bits whose result is only widened again.
            rounded = lax.optimization_barrier(weight.astype(param.dtype))
        else:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), steps), index)
            rounded = stochastic_round(weight, param.dtype, key=key)
        return rounded.astype(FLOAT32) - param.astype(FLOAT32)

    def update(
        gradients: Any, state: MixedPrecisionState, params: Any = None, **extra: Any
    ) -> tuple[Any, MixedPrecisionState]:
        if params is None and (not has_master or jax.tree.leaves(state.master)):
            raise ValueError("update needs params to round half-precision weights; got params=None")
        unscaled = state.loss_scale.unscale(_trainable(gradients))
        finite = all_finite(unscaled)
        if axis_name is not None:
            finite = lax.pmin(finite.astype(np.int32), axis_name) == 1
        steps = state.steps + finite.astype(np.int32)
        applies = finite & (steps % every == 0)

        accumulated = None
        if every > 1:
            unscaled = jax.tree.map(lambda total, new: total + new / every, state.accumulated, unscaled)
            kept = select_tree(finite, unscaled, state.accumulated)
            accumulated = jax.tree.map(lambda total: jnp.where(applies, 0, total), kept)

        weights = None if params is None else _trainable(_overlay(params, state.master))
        changes, inner_state = inner.update(unscaled, state.inner, weights, **extra)
        master = state.master
        if params is not None:
            structure: Any
            leaves, structure = jax.tree.flatten(params)
            changes, olds, masters = (structure.flatten_up_to(tree) for tree in (changes, weights, master))
            for i, param in enumerate(leaves):
                if changes[i] is not None and _is_half(param):
                    weight = olds[i] + changes[i]
                    changes[i] = half_update(i, param, weight, steps)
                    masters[i] = jnp.where(applies, weight, olds[i]) if has_master else None
            changes, master = (jax.tree.unflatten(structure, tree) for tree in (changes, masters))

        def gated(gradient: Any, change: Array | None) -> Array:
            return jnp.zeros(gradient.shape, np.int32) if change is None else jnp.where(applies, change, 0)

        return jax.tree.map(gated, gradients, changes), MixedPrecisionState(
            loss_scale=state.loss_scale.adjust(finite),
            skipped=state.skipped + (~finite).astype(np.int32),
            steps=steps,
            inner=select_tree(applies, inner_state, state.inner),
            master=master,
            accumulated=accumulated,
        )

    return optax.GradientTransformationExtraArgs(init, update)
