"""Makes our two stages of an attention that JAX ships, which has a derivative rule of its own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from jaxops.backends.stage import Arrays, Avals
from jaxops.base import compat
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ops.attention.layout import STATISTICS
from jaxops.ops.attention.stages import AttentionStage

_IN_WORDS = {
    "bias": "a bias",
    "mask": "a mask",
    "query_lengths": "lengths",
    "key_lengths": "lengths",
    "keep": "a given dropout mask",
    "dropout_key": "our dropout mask",
    "key_segments": "segments",
    "first_query": "a sharded sequence",
}


def resumed_gradients(
    attend: Callable[..., Array], factors: list[Array], saved: list[Array], dout: Array
) -> tuple[Array, ...]:
    """The gradients of `attend(*factors)`, given the output and the logsumexp that its forward would save.

    Each takes the place of the one residual of its type, so the forward is dead code and doesn't run again.
    """
    residuals, structure = jax.tree.flatten(jax.vjp(attend, *factors)[1])
    computed = [
        index for index, each in enumerate(residuals) if all(each is not factor for factor in factors)
    ]
    for array in saved:
        alike = [
            i for i in computed if (residuals[i].shape, residuals[i].dtype) == (array.shape, array.dtype)
        ]
        if len(alike) == 1:
            residuals[alike[0]] = array
    return jax.tree.unflatten(structure, residuals)(dout)


def on_one_batch_axis(function: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
    batch = operands["query"].shape[:-3]
    found = function({name: each.reshape(-1, *each.shape[len(batch) :]) for name, each in operands.items()})
    return {name: each.reshape(*batch, *each.shape[1:]) for name, each in found.items()}


def _step(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    if is_call(eqn, Call.CUSTOM_VJP):
        return jaxprs.evaluate(body_of(eqn), inputs, _step)
    if compat.is_partitioned_cudnn_call(eqn):
        return eqn.primitive.impl(*inputs, **eqn.params)
    return jaxprs.bind(eqn, inputs)


def run_locally(function: Callable[[Arrays], Arrays], operands: Arrays) -> Arrays:
    """Without dead code, or the partitioning of cuDNN's calls, which can't be lowered within ours."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(operands)
    live = closed.replace(
        jaxpr=partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(types), instantiate=True)[0]
    )
    return jax.tree.unflatten(
        jax.tree.structure(types), jaxprs.evaluate(live, jax.tree.leaves(operands), _step)
    )


def why_another_meaning(
    stage: AttentionStage, operands: Avals, kernel: str, takes: Collection[str] = ()
) -> str | None:
    """They differ from us in a row that is wholly masked, and their results are in the compute dtype."""
    if extra := next(
        (words for name, words in _IN_WORDS.items() if name in operands and name not in takes), None
    ):
        return f"{kernel} would not give the same results with {extra}"
    if stage.scores.may_be_faint:
        return f"{kernel} gives no weight to masked keys, and here a query might see no others"
    given = (each for each in stage.result_dtypes if each[0] not in (*STATISTICS, "remainder"))
    if wide := [name for name, dtype in given if dtype != stage.compute_dtype]:
        return f"{kernel} would round {wide[0]} to {stage.compute_dtype}, and it is {stage.dtypes[wide[0]]}"
    if 0 in operands["query"].shape:
        return f"{kernel} takes no empty arrays"
    return None
