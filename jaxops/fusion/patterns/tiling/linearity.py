"""Whether steps are linear in some values. Then a sum's parts may pass through them one at a time."""

import math
from collections.abc import Container, Sequence

from jaxops.fusion.patterns.tiling.flat import Flat, OwnRule, is_inexact
from jaxops.ir.axes import MOVES
from jaxops.ir.jaxprs import Equation, Var, variables

_IN_THE_FIRST = (*MOVES, "cumsum", "dynamic_slice", "neg", "reduce_sum", "rev", "split", "stop_gradient")
# The inputs that these add up or choose among.
_TERMS = {
    **dict.fromkeys(("add", "add_any", "concatenate", "pad", "stack", "sub"), slice(None)),
    **dict.fromkeys((*_IN_THE_FIRST, "unstack"), slice(1)),
    **dict.fromkeys(("scatter-add", "scatter-sub"), slice(0, 3, 2)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}


def is_zero(flat: Flat, var: Var) -> bool:
    return bool(flat.constants.scalar(var) == 0)


def is_linear(flat: Flat, eqn: Equation, varied: Container[Var]) -> bool:
    """For a step that has one of these among its inputs."""
    name = eqn.primitive.name
    places = [place for place, var in enumerate(eqn.invars) if variables([var]) and var in varied]
    if name in ("dot_general", "mul"):
        return len(places) == 1
    if name in ("convert_element_type", "div"):
        return places == [0] and is_inexact(eqn.invars[0]) and is_inexact(eqn.outvars[0])
    if name == "gather":
        fill = eqn.params["fill_value"]
        return places == [0] and (not fill or math.isnan(fill))
    terms = range(len(eqn.invars))[_TERMS.get(name, slice(0))]
    return set(places) <= set(terms) and all(
        each in places or is_zero(flat, eqn.invars[each]) for each in terms
    )


def _are_linear(flat: Flat, results: Sequence[Var], inputs: Sequence[Var]) -> bool:
    varied = set(inputs)
    for eqn in flat.program.eqns:
        if not varied.isdisjoint(variables(eqn.invars)):
            if not is_linear(flat, eqn, varied):
                return False
            varied.update(eqn.outvars)
    return all(is_zero(flat, var) or not varied.isdisjoint(variables([var])) for var in results)


def scales_with_its_cotangent(rule: OwnRule) -> bool:
    """A `custom_vjp` need not, as when it clips the gradient."""
    if not rule.is_reverse:
        return True
    program = rule.derivative.program
    return _are_linear(
        rule.derivative, program.outvars[len(rule.call.outvars) :], program.invars[len(rule.call.invars) :]
    )
