"""Finds the results of a chain that show the sign of a ReLU's input, so that no mask need be saved."""

from collections.abc import Sequence

import numpy as np

from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, Program, Var, opened, variables


def _beside_zero(eqn: Equation, primitive: str) -> Var | None:
    """The x of `primitive(x, 0)`, through any calls that hold just that step."""
    if is_call(eqn, Call.FUNCTION):
        body = opened(body_of(eqn))
        is_one_step = len(body.eqns) == len(body.invars) == 1 and body.outvars == body.eqns[0].outvars
        return eqn.invars[0] if is_one_step and _beside_zero(body.eqns[0], primitive) else None
    if eqn.primitive.name != primitive or variables(eqn.invars) != [eqn.invars[0]]:
        return None
    return eqn.invars[0] if np.all(np.asarray(eqn.invars[1].val) == 0) else None


def results_that_show(program: Program, results: Sequence[Var], tests: Sequence[Var]) -> dict[Var, Var]:
    """For each of the tests that is `x > 0`, one of the results that is `max(x, 0)`, if there is one."""
    makers = {eqn.outvars[0]: eqn for eqn in program.eqns if len(eqn.outvars) == 1}
    rectified = {_beside_zero(makers[var], "max"): var for var in variables(results) if var in makers}
    compared = {test: _beside_zero(makers[test], "gt") for test in tests}
    return {test: rectified[x] for test, x in compared.items() if x and x in rectified}
