"""Autocast through the primitives that hold jaxprs: jit, remat, shard_map, scan, while and cond."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.amp import lists
from jaxops.amp.equations import unchanged
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value
from jaxops.ir import jaxprs
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, body_of, is_call, with_alternatives, with_body
from jaxops.ir.jaxprs import Equation, is_castable, opened
from jaxops.ir.walk import contains

Interpret = Callable[[Rules, Any, Sequence[Value]], list[Value]]

_rewritten = JaxprCache()


def _rewrite(
    interpret: Interpret, rules: Rules, jaxpr: Any, dtypes: Sequence[Any], roles: Sequence[Role], pinned: bool
) -> tuple[Any, list[Role]]:
    """The jaxpr under autocast, and the roles of its outputs. `pinned` ones keep their dtypes."""

    def compute() -> tuple[Any, list[Role]]:
        out_roles: list[Role] = []

        def function(*arrays: Any) -> list[Any]:
            results = interpret(rules, jaxpr, list(map(Value, arrays, roles)))
            out_roles.extend(result.role for result in results)
            if pinned:
                return [
                    result.like(var.aval) for result, var in zip(results, opened(jaxpr).outvars, strict=True)
                ]
            return [result.array for result in results]

        avals = [
            var.aval if dtype is None else var.aval.update(dtype=dtype, weak_type=False)
            for var, dtype in zip(opened(jaxpr).invars, dtypes, strict=True)
        ]
        return jax.make_jaxpr(function)(*avals), out_roles

    return _rewritten.get(jaxpr, (rules, tuple(dtypes), tuple(roles), pinned), compute)


def _has_solver(jaxpr: Any) -> bool:
    return contains(jaxpr, lambda eqn: eqn.primitive.name in lists.SOLVERS)


def is_left_alone(jaxpr: Any) -> bool:
    """JAX's solvers and samplers are made of ordinary ops too, which need their precision."""
    source = (jaxpr.debug_info.func_src_info or "").replace("\\", "/").partition("/jax/_src/")[2]
    return source.startswith("random") or ("linalg" in source and _has_solver(jaxpr))


def _taking_consts(closed: Any) -> Any:
    """A checkpoint's jaxpr has no constants, but fusion may have inlined a call that has some."""
    if not closed.consts:
        return opened(closed)
    evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    return opened(jax.make_jaxpr(evaluate)(closed.consts, *closed.in_avals))


def call(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """jit and remat, whose inputs and outputs may change dtype."""
    jaxpr, is_checkpoint = body_of(eqn), is_call(eqn, Call.CHECKPOINT)
    if is_left_alone(opened(jaxpr)):
        return unchanged(eqn, values)
    dtypes = [
        value.aval.dtype if value.is_castable and value.aval.dtype != var.aval.dtype else None
        for value, var in zip(values, eqn.invars, strict=True)
    ]
    if rules.fuses and is_checkpoint:
        rules = dataclasses.replace(rules, checkpoint_policy=eqn.params["policy"])
    closed, roles = _rewrite(interpret, rules, jaxpr, dtypes, [value.role for value in values], pinned=False)
    operands, changes = [value.array for value in values], with_body(eqn, closed)
    if is_checkpoint:
        changes, prevent_cse = with_body(eqn, _taking_consts(closed)), eqn.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):
            changes["prevent_cse"] = (False,) * len(closed.consts) + prevent_cse
        operands = [*closed.consts, *operands]
    elif rules.fuses:  # A fused op may read an array later than the step that it replaces did.
        changes["donated_invars"] = (False,) * len(operands)
    return list(map(Value, jaxprs.bind(eqn, operands, **changes), roles))


def inline(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    return interpret(rules, body_of(eqn), values)


def control_flow(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """scan, while and cond keep their dtypes at the boundary.

    That keeps carries stable and branches alike, and the gradient of a shared weight adds up in float32.
    """
    if is_call(eqn, Call.SCAN):
        rules = dataclasses.replace(rules, is_in_loop=True)

    def rewrite(jaxpr: Any) -> Any:
        # At O2 whatever enters counts as half again, like a function's arguments.
        defers = [
            rules.level == "O2" and is_castable(var.aval) and var.aval.dtype.itemsize == 4
            for var in opened(jaxpr).invars
        ]
        roles = [Role.DEFERRED if deferred else Role.DATA for deferred in defers]
        return _rewrite(interpret, rules, jaxpr, [None] * len(roles), roles, pinned=True)[0]

    operands = [value.like(var.aval) for value, var in zip(values, eqn.invars, strict=True)]
    return [
        rules.argument(result) for result in jaxprs.bind(eqn, operands, **with_alternatives(eqn, rewrite))
    ]


def shard_map(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    roles: list[Role] = []

    def body(*shards: Any) -> tuple[Any, ...]:
        results = interpret(
            rules,
            body_of(eqn),
            [Value(shard, value.role) for shard, value in zip(shards, values, strict=True)],
        )
        roles[:] = [result.role for result in results]
        return tuple(result.array for result in results)

    results = jax.shard_map(
        body,
        mesh=eqn.params["mesh"],
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(*(value.array for value in values))
    return list(map(Value, results, roles))
