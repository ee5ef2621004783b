"""Takes quantised weights into the primitives that hold jaxprs. Each gives None if it can't."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxops.amp.frozen.deferred import is_lazy, made
from jaxops.amp.frozen.views import block_axis
from jaxops.base.packed import QuantizedArray, in_parts, is_packed, shard_count
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, alternatives, body_of, carry_of
from jaxops.ir.jaxprs import Equation

# Runs a jaxpr on inputs that may be lazy, and may give lazy results.
Follow = Callable[[Any, Sequence[Any]], list[Any]]


def _results(follow: Follow, jaxpr: Any, *inputs: Any) -> list[Any]:
    return list(map(made, follow(jaxpr, inputs)))


def _inline(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    return follow(body_of(eqn), inputs)


def _checkpoint(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    closed = jax.make_jaxpr(functools.partial(_results, follow, body_of(eqn)))(*inputs)
    operands = [*closed.consts, *jax.tree.leaves(inputs)]
    count = len(closed.consts)
    body = jax.make_jaxpr(lambda *x: jax.core.eval_jaxpr(closed.jaxpr, x[:count], *x[count:]))(*operands)
    prevent_cse = eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        each = (flag for flag, value in zip(prevent_cse, inputs, strict=True) for _ in jax.tree.leaves(value))
        prevent_cse = (*(False,) * count, *each)
    return jaxprs.bind(eqn, operands, jaxpr=jaxprs.opened(body), prevent_cse=prevent_cse)


def _scan(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    carry, params = carry_of(eqn), eqn.params
    stacks = [each if is_packed(each) and block_axis(each) else made(each) for each in inputs[carry.stop :]]

    def step(carried: list[Any], layer: list[Any]) -> Any:
        results = _results(follow, body_of(eqn), *inputs[: carry.start], *carried, *layer)
        return results[: len(carry)], results[len(carry) :]

    start = list(map(made, inputs[carry.start : carry.stop]))
    ends, stacked = lax.scan(step, start, stacks, params["length"], params["reverse"], params["unroll"])
    return [*ends, *stacked]


def _while(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    test, split = eqn.params["cond_jaxpr"], eqn.params["cond_nconsts"]
    first = split + eqn.params["body_nconsts"]
    if test.out_avals[0].shape:
        return None
    return lax.while_loop(
        lambda carried: _results(follow, test, *inputs[:split], *carried)[0],
        lambda carried: _results(follow, body_of(eqn), *inputs[split:first], *carried),
        list(map(made, inputs[first:])),
    )


def _cond(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    if eqn.params.get("branches_platforms"):
        return None
    return lax.switch(
        inputs[0], [functools.partial(_results, follow, each) for each in alternatives(eqn)], *inputs[1:]
    )


def _shard_map(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    params = eqn.params

    def fit(value: Any, spec: Any) -> Any:
        if isinstance(value, QuantizedArray) and value.ndim:
            entry = spec.partitions[block_axis(value) : block_axis(value) + 1]
            if cut := in_parts(value, shard_count(params["mesh"], entry)):
                return cut
        return None if is_lazy(value) else value

    operands = [fit(*each) for each in zip(inputs, params["in_specs"], strict=True)]
    if any(each is None for each in operands):
        return None
    return jax.shard_map(
        lambda *shards: tuple(_results(follow, body_of(eqn), *shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)


def _custom_jvp(follow: Follow, eqn: Equation, inputs: list[Any]) -> Any:
    """If no derivative can reach it, its rule doesn't matter."""
    tracers = (each for each in jax.tree.leaves(inputs, is_packed) if isinstance(each, jax.core.Tracer))
    return (
        None
        if any(jax.dtypes.issubdtype(x.dtype, np.inexact) for x in tracers)
        else _inline(follow, eqn, inputs)
    )


THROUGH: dict[Call, Callable[[Follow, Equation, list[Any]], Any]] = {
    Call.JIT: _inline,
    Call.CLOSED: _inline,
    Call.CHECKPOINT: _checkpoint,
    Call.SCAN: _scan,
    Call.WHILE: _while,
    Call.COND: _cond,
    Call.SHARD_MAP: _shard_map,
    Call.CUSTOM_JVP: _custom_jvp,
}
