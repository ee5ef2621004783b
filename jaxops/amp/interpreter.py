"""Runs a jaxpr with the dtypes that autocast's rules give."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxops.amp import calls, custom_rules, equations, lists
from jaxops.amp.chains import chain_p, chained
from jaxops.amp.eight_bits import Spared, reasons_among, recipe_for, spared_scope
from jaxops.amp.fused import fused, run_fused
from jaxops.amp.product import product_p
from jaxops.amp.recompute import run_chain
from jaxops.amp.regions import region_of
from jaxops.amp.rules import Rules
from jaxops.amp.values import Value, constant
from jaxops.base import compat
from jaxops.base.sources import blame
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.fusion.rewrite import fused_p
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, call_kind

_THROUGH = {
    Call.JIT: calls.call,
    Call.CHECKPOINT: calls.call,
    Call.CLOSED: calls.inline,
    Call.SHARD_MAP: calls.shard_map,
    **dict.fromkeys(Call.CONTROL_FLOW, calls.control_flow),
}
_CUSTOM_RULES = {Call.CUSTOM_JVP: custom_rules.custom_jvp, Call.CUSTOM_VJP: custom_rules.custom_vjp}
_OURS = {op_p: equations.our_op, kernel_p: equations.our_kernel}
_SPARED_AS_OURS = {kernel_p: Spared.GRAD_INSIDE, product_p: Spared.INNER_AUTOCAST}
_OPAQUE_CALL = (
    "autocast can't see into a hijax primitive, so it keeps its own dtypes. "
    "On this JAX, the jax_remat3 and jax_custom_vjp3 flags make such primitives."
)


def _step(rules: Rules, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
    if (kind := call_kind(eqn)) in _THROUGH:
        return _THROUGH[kind](interpret, rules.inside(eqn), eqn, values)
    if eqn.primitive is fused_p:
        return run_fused(interpret, rules, eqn, values)
    if eqn.primitive is chain_p:
        return run_chain(interpret, rules, eqn, values)
    if recipe_for(rules, eqn):
        return equations.in_8_bits(rules, eqn, values)
    made_by_us = _SPARED_AS_OURS.get(eqn.primitive) if rules.recipe else None
    with spared_scope([made_by_us] if made_by_us else reasons_among(rules, [eqn])):
        return _cast(rules, eqn, values)


def _cast(rules: Rules, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
    if not rules.casts:
        return equations.unchanged(eqn, values)
    if (kind := call_kind(eqn)) in _CUSTOM_RULES:
        # JAX transposes the products in a rule, and neither our ops nor the rules of chains have a transpose.
        plain = dataclasses.replace(rules, fuses=False, recomputes=False, is_inside_rule=True)
        return _CUSTOM_RULES[kind](interpret, plain, eqn, values)
    if compat.hides_a_function(eqn):
        warnings.warn(_OPAQUE_CALL, RuntimeWarning, stacklevel=1)
    if equations.has_other_floats(eqn):
        return equations.unchanged(eqn, values)
    if eqn.primitive in _OURS:
        return _OURS[eqn.primitive](rules, eqn, values)
    results = equations.primitive(rules, eqn, values)
    if not rules.has_chains or rules.is_inside_chain or eqn.primitive.name in lists.PRODUCTS:
        return results
    return [result.at_most(var.aval) for result, var in zip(results, eqn.outvars, strict=True)]


def interpret(rules: Rules, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    """Takes a jaxpr that `plan.planned` has been over, if the rules round products."""

    def step(eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        try:
            return equations.unchanged(eqn, values) if region_of(eqn) else _step(rules.at(eqn), eqn, values)
        except FloatingPointError as error:  # From jax_debug_nans or jax_debug_infs.
            blame(error, eqn.source_info.traceback)
            raise

    if rules.fuses:
        jaxpr = fused(rules, jaxpr)
    if rules.has_chains and not rules.is_inside_chain:
        jaxpr = chained(jaxpr, rules.has_packed)
    from_literal = functools.partial(constant, half=rules.half, exactly=rules.has_chains)
    return jaxprs.evaluate(jaxpr, inputs, step, from_literal, rules.argument)
