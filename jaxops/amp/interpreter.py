"""Runs a jaxpr with the dtypes that autocast's rules give."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxops.amp import calls, custom_rules, jaxprs, ops
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value, constant
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.settings import FULL_PRECISION_SCOPE

_HIGHER_ORDER = {
    "jit": calls.call,
    "remat2": calls.call,
    "checkpoint": calls.call,
    "scan": calls.control_flow,
    "while": calls.control_flow,
    "cond": calls.control_flow,
    "shard_map": calls.shard_map,
    "custom_jvp_call": custom_rules.custom_jvp,
    "custom_vjp_call": custom_rules.custom_vjp,
}
_OURS = {op_p: ops.our_op, kernel_p: ops.our_kernel}
_OPAQUE_CALL = (
    "autocast can't see into a hijax primitive, so it keeps its own dtypes. "
    "On this JAX, the jax_remat3 and jax_custom_vjp3 flags make such primitives."
)


def interpret(rules: Rules, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    def step(eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        scopes = str(eqn.source_info.name_stack)
        if FULL_PRECISION_SCOPE in scopes:
            return ops.unchanged(eqn, values)
        here = dataclasses.replace(rules, backward=True) if "transpose(" in scopes else rules
        if eqn.primitive.name in _HIGHER_ORDER:
            return _HIGHER_ORDER[eqn.primitive.name](interpret, here, eqn, values)
        if eqn.primitive.name == "call_hi_primitive":
            warnings.warn(_OPAQUE_CALL, RuntimeWarning, stacklevel=1)
        if ops.has_other_floats(eqn):
            return ops.unchanged(eqn, values)
        return _OURS.get(eqn.primitive, ops.primitive)(here, eqn, values)

    return jaxprs.evaluate(jaxpr, inputs, step, lambda scalar: constant(scalar, rules.half), rules.argument)
