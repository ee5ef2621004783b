"""Makes our two stages of an attention that JAX ships, which has a derivative rule of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from jaxops.backends.stage import Arrays, Avals
from jaxops.base import compat
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ops.attention.scores import HIDING_BIAS, Masking
from jaxops.ops.attention.stages import AttentionStage

# A library takes a mask as an array that all heads share. Past this size for one example, blocks do better.
_LARGEST_MASK = 2**30


def resumed_gradients(
    attend: Callable[..., Array], inputs: list[Array], saved: list[Array], dout: Array
) -> tuple[Array, ...]:
    """The gradients of `attend(*inputs)`, given the output and the logsumexp that its forward would save.

    Each takes the place of the one residual of its type, so the forward is dead code and doesn't run again.
    """
    residuals, structure = jax.tree.flatten(jax.vjp(attend, *inputs)[1])
    computed = [index for index, each in enumerate(residuals) if all(each is not given for given in inputs)]
    for array in saved:
        (index,) = (
            i for i in computed if (residuals[i].shape, residuals[i].dtype) == (array.shape, array.dtype)
        )
        residuals[index] = array
    return jax.tree.unflatten(structure, residuals)(dout)


def on_one_batch_axis(function: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
    """What the whole batch shares keeps a size of 1."""
    batch = operands["query"].shape[:-3]

    def flat(array: Array) -> Array:
        own, rest = array.shape[: len(batch)], array.shape[len(batch) :]
        return (array if math.prod(own) == 1 else jnp.broadcast_to(array, batch + rest)).reshape(-1, *rest)

    def restored(array: Array) -> Array:
        return array.reshape(*(batch if len(array) > 1 else [1] * len(batch)), *array.shape[1:])

    return jax.tree.map(restored, function(jax.tree.map(flat, operands)))


def _evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    used = set(jaxprs.variables([*closed.outvars, *(var for eqn in closed.eqns for var in eqn.invars)]))

    def step(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if is_call(eqn, Call.CUSTOM_VJP):
            return _evaluate(body_of(eqn), inputs)
        if compat.is_partitioned_cudnn_call(eqn):
            return compat.bare_cudnn_call(eqn, inputs, [var in used for var in eqn.outvars])
        return jaxprs.bind(eqn, inputs)

    return jaxprs.evaluate(closed, inputs, step)


def run_locally(function: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
    """Without dead code, or the partitioning of cuDNN's calls, which can't be lowered within ours."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(operands)
    live = closed.replace(
        jaxpr=partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(types), instantiate=True)[0]
    )
    return jax.tree.unflatten(jax.tree.structure(types), _evaluate(live, jax.tree.leaves(operands)))


def why_another_meaning(stage: AttentionStage, operands: Avals, kernel: str) -> str | None:
    scores = stage.scores
    if "dropout_key" in operands or ("keep" in operands and operands["keep"].shape[-1] > 1):
        return f"{kernel} can't be given a dropout mask"
    if scores.keep_scale != 1:
        return f"{kernel} takes no factor on the weights; got {scores.keep_scale}"
    if scores.may_be_faint and scores.fill > HIDING_BIAS and scores.masking is not Masking.ADDS:
        return f"{kernel} gives no weight to masked keys, and a fill of {scores.fill:g} might"
    if scores.cap is not None and (
        "bias" in operands or (scores.may_be_faint and scores.masking is Masking.ADDS)
    ):
        return f"{kernel} takes no bias or added mask after a soft cap"
    if 0 in operands["query"].shape:
        return f"{kernel} takes no empty arrays"
    return None


def why_mask_is_too_large(operands: Avals, kernel: str) -> str | None:
    queries, keys = operands["query"].shape[-3], operands["key"].shape[-3]
    if queries * keys > _LARGEST_MASK:
        return f"{kernel} would need the mask as an array of {queries} by {keys}"
    return None
