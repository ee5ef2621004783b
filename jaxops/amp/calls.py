"""Autocast through the primitives that hold jaxprs: jit, remat, shard_map, scan, while and cond."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxops import jaxprs
from jaxops.amp import lists
from jaxops.amp.equations import unchanged
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value
from jaxops.jaxprs import Equation, is_castable, opened

Interpret = Callable[[Rules, Any, Sequence[Value]], list[Value]]

# A repeated layer is rewritten once, and an eager call finds its programs already compiled.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _rewrite(
    interpret: Interpret, rules: Rules, jaxpr: Any, dtypes: Sequence[Any], roles: Sequence[Role], pinned: bool
) -> tuple[Any, list[Role]]:
    """The jaxpr under autocast, and the roles of its outputs. `pinned` ones keep their dtypes."""
    key = (rules, tuple(dtypes), tuple(roles), pinned)
    cache = _rewritten.setdefault(jaxpr, {})
    if key not in cache:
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
        cache[key] = jax.make_jaxpr(function)(*avals), out_roles
    return cache[key]


def _has_solver(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in lists.SOLVERS or any(map(_has_solver, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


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
    jaxpr = eqn.params["jaxpr"]
    if is_left_alone(opened(jaxpr)):
        return unchanged(eqn, values)
    dtypes = [
        value.aval.dtype if value.is_castable and value.aval.dtype != var.aval.dtype else None
        for value, var in zip(values, eqn.invars, strict=True)
    ]
    if rules.fusion and eqn.primitive.name != "jit":
        rules = dataclasses.replace(rules, checkpoint_policy=eqn.params["policy"])
    closed, roles = _rewrite(interpret, rules, jaxpr, dtypes, [value.role for value in values], pinned=False)
    operands, changes = [value.array for value in values], {"jaxpr": closed}
    if eqn.primitive.name != "jit":
        changes, prevent_cse = {"jaxpr": _taking_consts(closed)}, eqn.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):
            changes["prevent_cse"] = (False,) * len(closed.consts) + prevent_cse
        operands = [*closed.consts, *operands]
    elif rules.fusion:  # A fused op may read an array later than the step that it replaces did.
        changes["donated_invars"] = (False,) * len(operands)
    return list(map(Value, jaxprs.bind(eqn, operands, **changes), roles))


def control_flow(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    """scan, while and cond keep their dtypes at the boundary.

    That keeps carries stable and branches alike, and the gradient of a shared weight adds up in float32.
    """
    if eqn.primitive.name == "scan":
        rules = dataclasses.replace(rules, is_in_loop=True)

    def rewrite(jaxpr: Any) -> Any:
        # At O2 whatever enters counts as half again, like a function's arguments.
        defers = [
            rules.level == "O2" and is_castable(var.aval) and var.aval.dtype.itemsize == 4
            for var in opened(jaxpr).invars
        ]
        roles = [Role.DEFERRED if deferred else Role.DATA for deferred in defers]
        return _rewrite(interpret, rules, jaxpr, [None] * len(roles), roles, pinned=True)[0]

    changes: dict[str, Any] = {
        key: rewrite(eqn.params[key]) for key in ("jaxpr", "body_jaxpr") if key in eqn.params
    }
    if "branches" in eqn.params:
        changes["branches"] = tuple(map(rewrite, eqn.params["branches"]))
    operands = [value.like(var.aval) for value, var in zip(values, eqn.invars, strict=True)]
    return [rules.argument(result) for result in jaxprs.bind(eqn, operands, **changes)]


def shard_map(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    roles: list[Role] = []

    def body(*shards: Any) -> tuple[Any, ...]:
        results = interpret(
            rules,
            eqn.params["jaxpr"],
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
