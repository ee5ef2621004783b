"""Runs a jaxpr with the dtypes that autocast's rules give."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxops import jaxprs
from jaxops.amp import calls, custom_rules, equations
from jaxops.amp.fused import fused, run_fused
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value, constant
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.fusion.rewrite import fused_p
from jaxops.settings import FULL_PRECISION_SCOPE

_HIGHER_ORDER = {
    "jit": calls.call,
    "remat2": calls.call,
    "checkpoint": calls.call,
    "scan": calls.control_flow,
    "while": calls.control_flow,
    "cond": calls.control_flow,
    "shard_map": calls.shard_map,
}
_CUSTOM_RULES = {"custom_jvp_call": custom_rules.custom_jvp, "custom_vjp_call": custom_rules.custom_vjp}
_OURS = {op_p: equations.our_op, kernel_p: equations.our_kernel}
_OPAQUE_CALL = (
    "autocast can't see into a hijax primitive, so it keeps its own dtypes. "
    "On this JAX, the jax_remat3 and jax_custom_vjp3 flags make such primitives."
)


def interpret(rules: Rules, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    def step(eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        scopes = str(eqn.source_info.name_stack)
        if FULL_PRECISION_SCOPE in scopes:
            return equations.unchanged(eqn, values)
        here = dataclasses.replace(rules, backward=True) if "transpose(" in scopes else rules
        if eqn.primitive.name in _HIGHER_ORDER:
            return _HIGHER_ORDER[eqn.primitive.name](interpret, here, eqn, values)
        if eqn.primitive is fused_p:
            return run_fused(here, eqn, values)
        if not rules.casts:
            return equations.unchanged(eqn, values)
        if eqn.primitive.name in _CUSTOM_RULES:
            # JAX transposes the products in a rule, and our ops have no transpose.
            unfused = dataclasses.replace(here, fusion=None)
            return _CUSTOM_RULES[eqn.primitive.name](interpret, unfused, eqn, values)
        if eqn.primitive.name == "call_hi_primitive":
            warnings.warn(_OPAQUE_CALL, RuntimeWarning, stacklevel=1)
        if equations.has_other_floats(eqn):
            return equations.unchanged(eqn, values)
        return _OURS.get(eqn.primitive, equations.primitive)(here, eqn, values)

    from_literal = functools.partial(constant, half=rules.half)
    return jaxprs.evaluate(
        fused(rules, jaxpr) if rules.fusion else jaxpr, inputs, step, from_literal, rules.argument
    )
