"""Lays a block's calls open, so that its products take what they would in a loop that was written by hand."""

import collections
import dataclasses
import functools
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxops.backends.stage import Stage
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.kernel_call import KernelCall, kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, Program, Var, is_castable, live_equations, variables
from jaxops.ops.linear.stages import LinearBackward, LinearForward
from jaxops.ops.ragged.stages import BatchedBackward, BatchedForward


def _call_of(eqn: Equation, *stages: type[Stage]) -> KernelCall | None:
    call = eqn.params["call"] if eqn.primitive is kernel_p else None
    return call if call and isinstance(call.stage, stages) and not (call.maps or call.packings) else None


def _inlined(is_accelerated: bool, jaxpr: Any, *inputs: Any) -> list[Any]:
    def step(eqn: Equation, inputs: list[Any]) -> list[Any]:
        if is_call(eqn, Call.DIRECT) or eqn.primitive is op_p:
            return _inlined(
                is_accelerated, eqn.params["jaxpr"] if eqn.primitive is op_p else body_of(eqn), *inputs
            )
        call = _call_of(eqn, LinearForward, LinearBackward, BatchedForward, BatchedBackward)
        # There XLA multiplies by default. Laid open, its casts join the steps around it.
        if (
            is_accelerated
            and call
            and not call.settings.tuning
            and call.settings.implementation in (None, "xla")
        ):
            found = call.stage.xla_on_accelerator(dict(zip(call.names, inputs, strict=True)))
            return [found[name] for name in call.stage.results]
        return jaxprs.bind(eqn, inputs)

    return jaxprs.evaluate(jaxpr, inputs, step)


def laid_open(jaxpr: Any, is_accelerated: bool) -> Program:
    """It can't be differentiated, since it has lost its rules.

    A product reads a weight that was widened only for its gradient's sake as it was, and adds that gradient
    to the other blocks' in place.
    """
    flat = jax.make_jaxpr(functools.partial(_inlined, is_accelerated, jaxpr))(*jaxpr.in_avals)
    # This also drops the gradients that a kernel would give and nothing reads.
    live, _ = partial_eval.dce_jaxpr(flat.jaxpr, [True] * len(flat.out_avals), instantiate=True)
    program, equations = Program.of(flat), live.eqns
    makers = {var: eqn for eqn in equations for var in eqn.outvars}
    readers = collections.Counter(
        variables([*program.outvars, *(var for eqn in equations for var in eqn.invars)])
    )
    sums: dict[Var, Equation] = {
        eqn.invars[1]: eqn
        for eqn in equations
        if eqn.primitive.name == "add"
        and len(variables(eqn.invars)) == 2
        and eqn.invars[0] not in makers
        and readers[eqn.invars[1]] == 1
        and eqn.invars[0].aval == eqn.invars[1].aval
    }
    absorbed = set()

    def unwidened(var: Var) -> Var:
        cast = makers.get(var) if variables([var]) else None
        is_widening = cast and cast.primitive.name == "convert_element_type" and var.aval.dtype == FLOAT32
        return cast.invars[0] if cast and is_widening and is_castable(cast.invars[0].aval) else var

    def adjusted(eqn: Equation) -> Equation:
        if not (call := _call_of(eqn, LinearForward, LinearBackward)):
            return eqn
        operands = {
            name: unwidened(var) if name == "w" else var
            for name, var in zip(call.names, eqn.invars, strict=True)
        }
        results = dict(zip(call.stage.results, eqn.outvars, strict=True))
        if "w_sum" not in operands and (total := sums.get(results.get("dw"))):
            operands["w_sum"], results["dw"] = total.invars[0], total.outvars[0]
            absorbed.add(total)
        params = {"call": dataclasses.replace(call, names=tuple(operands))}
        return eqn.replace(invars=list(operands.values()), outvars=list(results.values()), params=params)

    changed = [eqn for eqn in list(map(adjusted, equations)) if eqn not in absorbed]
    return dataclasses.replace(program, eqns=live_equations(changed, program.outvars))
