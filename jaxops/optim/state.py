"""The state of `mixed_precision`, and what can be read from it."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.amp.loss_scale import OVERFLOWED_AT_FLOOR, DynamicLossScale, LossScale
from jaxops.amp.trees import select_tree
from jaxops.base.nnx_objects import without_variables
from jaxops.optim import streak

Tree = TypeVar("Tree")


def _is_count(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == np.int32


class _Leaves(NamedTuple):
    loss_scale: LossScale
    skipped: Array
    steps: Array
    inner: Any
    master: Any
    accumulated: Any


class MixedPrecisionState(_Leaves):
    """The state of `mixed_precision`, a named tuple. Later releases will load it as it is stored.

    In format 1, `stuck` has no field of its own. A dynamic scale's `counter` is -1 while it is stuck. With
    any other scale, the bits of the leaf `skipped` above the lowest 26 record the steps that were skipped in
    a row. The attribute `skipped` leaves them out. So does `flax.serialization`, and a state that it restores
    counts those steps afresh.

    Attributes:
        loss_scale: The scale for the next step.
        skipped: How many calls had gradients that weren't finite.
        steps: How many other calls there were.
        inner: The wrapped optimizer's state.
        master: float32 weights, with None for parameters that need none.
        accumulated: The mean gradient so far, or None if `every` is 1.
    """

    __slots__ = ()

    @property
    def skipped(self) -> Array:
        """How many calls had gradients that weren't finite."""
        if isinstance(self.loss_scale, DynamicLossScale):
            return super().skipped
        # A tree of shapes or of shardings is a state too.
        return jax.tree.map(
            lambda leaf: streak.count_in(leaf) if _is_count(leaf) else leaf,
            super().skipped,
        )

    @property
    def keeps_its_dtypes(self) -> bool:
        """Tells a policy's casts to leave the state alone."""
        return True

    @property
    def stuck(self) -> Array:
        """Whether scaling can't help. With a dynamic scale, the last step overflowed at its floor. With a
        static one or none, the last 20 steps did, or all so far.
        """
        scale, leaf, steps = without_variables((self.loss_scale, super().skipped, self.steps))
        if isinstance(scale, DynamicLossScale):
            return jnp.equal(scale.counter, OVERFLOWED_AT_FLOOR)
        return jnp.where(steps == 0, leaf > 0, streak.streak_in(leaf, steps) == streak.STUCK_AFTER)


def counted(state: MixedPrecisionState, finite: Array) -> tuple[Array, Array]:
    """The leaves `skipped` and `steps` after one more call."""
    _, leaf, steps, *_ = state
    if isinstance(state.loss_scale, DynamicLossScale):
        return leaf + (~finite).astype(np.int32), steps + finite.astype(np.int32)
    return streak.advanced(leaf, steps, ~finite), steps + finite.astype(np.int32)


# Pickles name the class by its module, so that must be the public one.
MixedPrecisionState.__module__ = "jaxops.optim"


def states_in(tree: Any) -> list[MixedPrecisionState]:
    def is_ours(node: Any) -> bool:
        return isinstance(node, MixedPrecisionState)

    return list(filter(is_ours, jax.tree.leaves(tree, is_leaf=is_ours)))


def _skipped(argument: str, state: Any) -> Any:
    if not (states := states_in(state)):
        raise TypeError(f"{argument} must be or hold a state of mixed_precision; got {type(state).__name__}")
    return sum(without_variables(each.skipped) for each in states)


def unless_skipped(new: Tree, old: Tree, *, before: Any, after: Any) -> Tree:
    """`new`, or `old` if the optimizer skipped the step. It keeps an overflow out of batch statistics.

    Args:
        new: The model's state as the forward pass left it.
        old: The same tree from before the forward pass.
        before: The state of `mixed_precision` before the step, or a tree that holds it.
        after: That state after the step.

    Example:
        >>> import jax.numpy as jnp, jaxops, optax
        >>> optimizer, w = jaxops.optim.mixed_precision(optax.sgd(0.25)), jnp.ones(1)
        >>> before = optimizer.init(w)
        >>> w, after = jaxops.optim.apply_gradients(optimizer, jnp.array([jnp.inf]), before, w)
        >>> jaxops.optim.unless_skipped(jnp.array([jnp.nan]), jnp.array([3.0]), before=before, after=after)
        Array([3.], dtype=float32)
    """
    counts = _skipped("before", before), _skipped("after", after)
    if before is after:
        raise ValueError(
            "before and after are the same object. An nnx.Optimizer changes its state in place: use "
            "jaxops.nnx.apply_gradients(..., if_skipped=) with it"
        )
    return select_tree(jnp.equal(*counts), new, old)
