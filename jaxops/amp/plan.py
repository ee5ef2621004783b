"""What autocast must know of an equation beyond its inputs: where they come from, and what reads its results.

Both are followed through nested calls. A jaxpr that several calls share is planned once for each context.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxops.amp import lists
from jaxops.amp.distances import is_cross_term, with_cross_terms_marked
from jaxops.amp.regions import region_of
from jaxops.amp.requests import Origin, Request, contracted_size, request_of, request_of_op
from jaxops.amp.rules import Rules
from jaxops.amp.uses import EXACT, JOINS, ROUNDED, Use, joined, reads_of
from jaxops.amp.values import CAST_SCOPE
from jaxops.base import compat
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.op_call import op_p
from jaxops.ir import jaxprs
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, alternatives, body_of, carry_of, first_body_operand, is_call, with_body
from jaxops.ir.jaxprs import Equation, Var, is_castable, opened

ARGUMENT = Origin(is_stored=True)
_known_origins, _planned_bodies = JaxprCache(), JaxprCache()


@dataclasses.dataclass(frozen=True)
class Plan:
    origins: tuple[Origin, ...]  # Of the inputs.
    reads: tuple[Use, ...]  # Of the inputs, by this equation and what follows from it.
    uses: tuple[Use, ...]  # Of the results.
    request: Request | None = None


class PlannedEquation(JaxprEqn):
    """JAX can run it like any other, as it must where autocast leaves a call alone."""

    __slots__ = ("plan",)

    def __init__(self, eqn: Equation, plan: Plan) -> None:
        fields = eqn.invars, eqn.outvars, eqn.primitive, eqn.params, eqn.effects, eqn.source_info, eqn.ctx
        super().__init__(*fields)
        self.plan = plan

    def replace(self, *fields: Any, **changes: Any) -> JaxprEqn:
        """It holds for a copy with other variables or scopes. With other parameters, only its uses do."""
        copy = super().replace(*fields, **changes)
        if copy.params is self.params:
            return PlannedEquation(copy, self.plan)
        if not set(copy.outvars) <= set(self.outvars):
            return copy
        origin = Origin(follows_product=any(each.follows_product for each in self.plan.origins))
        uses = dict(zip(self.outvars, self.plan.uses, strict=True))
        count = len(copy.invars)
        return PlannedEquation(
            copy, Plan((origin,) * count, (EXACT,) * count, tuple(uses[var] for var in copy.outvars))
        )


def plan_of(eqn: Equation) -> Plan:
    if isinstance(eqn, PlannedEquation):
        return eqn.plan
    return Plan((Origin(),) * len(eqn.invars), (EXACT,) * len(eqn.invars), (EXACT,) * len(eqn.outvars))


def _read(origins: dict[Var, Origin], variables: Sequence[Var]) -> tuple[Origin, ...]:
    return tuple(Origin() if isinstance(var, Literal) else origins[var] for var in variables)


def _origins(rules: Rules, jaxpr: Any, inputs: tuple[Origin, ...]) -> dict[Var, Origin]:
    def compute() -> dict[Var, Origin]:
        body = opened(jaxpr)
        known = dict.fromkeys(body.constvars, ARGUMENT) | dict(zip(body.invars, inputs, strict=True))
        for eqn in body.eqns:
            known.update(zip(eqn.outvars, _made(rules.at(eqn), eqn, _read(known, eqn.invars)), strict=True))
        return known

    return _known_origins.get(jaxpr, (rules, inputs), compute)


def _made(rules: Rules, eqn: Equation, inputs: tuple[Origin, ...]) -> Sequence[Origin]:
    name = eqn.primitive.name
    if is_call(eqn, Call.DIRECT):
        body = body_of(eqn)
        return _read(_origins(rules, body, inputs), opened(body).outvars)
    if name in lists.MOVES:
        return inputs * len(eqn.outvars) if len(inputs) == 1 else inputs[:1] * len(eqn.outvars)
    if name in JOINS and len(set(inputs)) == 1:
        return inputs[:1]
    if name == "convert_element_type":
        old, new = eqn.invars[0].aval, eqn.params["new_dtype"]
        if old.dtype == new:
            return inputs
        # Transposing a cast down makes one up, which is no more the user's than those of an inner autocast.
        is_users = not rules.backward and CAST_SCOPE not in compat.scope_names(eqn)
        widens = is_users and is_castable(old) and new == FLOAT32
        return [inputs[0]._replace(widened_from=np.dtype(old.dtype) if widens else None)]
    follows = multiplies(eqn) or any(origin.follows_product for origin in inputs)
    return [Origin(follows_product=follows)] * len(eqn.outvars)


def multiplies(eqn: Equation) -> bool:
    return eqn.primitive.name in lists.PRODUCTS or (
        eqn.primitive is op_p and eqn.params["call"].op.multiplies
    )


def _loop_inputs(rules: Rules, body: Any, inputs: tuple[Origin, ...], carry: range) -> tuple[Origin, ...]:
    """A carried value is computed, unless the loop only passes it on."""
    results = _read(_origins(rules, body, inputs), opened(body).outvars)
    carried = (
        first if first == later else Origin(follows_product=first.follows_product or later.follows_product)
        for first, later in zip(inputs[carry.start : carry.stop], results, strict=False)
    )
    return *inputs[: carry.start], *carried, *inputs[carry.stop :]


def _across_a_boundary(use: Use) -> Use:
    """Loops and conditionals keep their dtypes there, so a use is exact. It may still need its digits."""
    return EXACT._replace(whole=use.whole, needs_digits=use.needs_digits)


def _control_flow(
    rules: Rules, eqn: Equation, inputs: tuple[Origin, ...], uses: tuple[Use, ...]
) -> tuple[dict[str, Any], list[Use]]:
    """The parameters that change, and the uses of the inputs."""
    uses = tuple(map(_across_a_boundary, uses))
    first = first_body_operand(eqn)
    if is_call(eqn, Call.COND):
        branches, reads = zip(
            *(_planned_body(rules, each, inputs[first:], uses) for each in alternatives(eqn)), strict=True
        )
        return with_body(eqn, branches), [
            EXACT,
            *(_across_a_boundary(joined(each)) for each in zip(*reads, strict=True)),
        ]
    body, carry = body_of(eqn), carry_of(eqn)
    origins = _loop_inputs(rules, body, inputs[first:], carry)
    # What one turn carries, the next reads.
    next_reads = _planned_body(rules, body, origins, uses)[1][carry.start : carry.stop]
    carried = (_across_a_boundary(joined(pair)) for pair in zip(uses, next_reads, strict=False))
    body, inner = _planned_body(rules, body, origins, (*carried, *uses[len(carry) :]))
    return with_body(eqn, body), [EXACT] * first + [
        joined([EXACT, _across_a_boundary(read)]) for read in inner
    ]


def _needs(product: Equation, use: Use) -> Request | None:
    return Request.DISTANCE if is_cross_term(product) else use.needs_digits


def _product(rules: Rules, eqn: Equation, inputs: tuple[Origin, ...], use: Use) -> tuple[Request | None, Use]:
    name = eqn.primitive.name
    if not any(is_castable(var.aval) for var in eqn.invars[:2]):
        return None, Use(is_exact=True)
    if name not in rules.low or not all(is_castable(var.aval) for var in (*eqn.invars[:2], *eqn.outvars)):
        return None, EXACT
    request = request_of(rules, eqn, inputs[0], inputs[1], _needs(eqn, use))
    may_route = not request and rules.level != "O2" and name not in rules.forced
    if may_route and math.isfinite(use.selected_along) and use.selected_along <= contracted_size(eqn):
        request = Request.ROUTER
    return request, Use(is_exact=True) if request and request.keeps_operands else ROUNDED


def _our_op(rules: Rules, eqn: Equation, use: Use) -> tuple[Request | None, list[Use]]:
    call = eqn.params["call"]
    if call.op.multiplies:
        request = request_of_op(rules, call.op, _needs(eqn, use))
        rounds = not request and (call.op.listed_as or call.op.name) in rules.low
        return request, [ROUNDED if rounds and call.op.rounds(name) else EXACT for name in call.names]
    if call.op.reads_exactly:
        return None, [EXACT] * len(call.names)
    # Elementwise ops between two products are no reason to leave 16 bits.
    return None, [use if use.only_feeds_products else use.exactly] * len(call.names)


def _planned_equation(
    rules: Rules, eqn: Equation, inputs: tuple[Origin, ...], uses: tuple[Use, ...]
) -> Equation:
    name, request = eqn.primitive.name, None
    changes: dict[str, Any] = {}
    use = uses[0] if len(uses) == 1 else EXACT if not uses else joined(uses)
    reads: Sequence[Use]
    if not eqn.invars and not is_call(eqn, Call.DIRECT | Call.SCAN):
        reads = ()
    elif is_call(eqn, Call.DIRECT):
        body, reads = _planned_body(rules, body_of(eqn), inputs, uses)
        if region_of(eqn):
            reads = [read.exactly for read in reads]
        else:
            changes = with_body(eqn, body)
    elif region_of(eqn) and (multiplies(eqn) or is_call(eqn, Call.CONTROL_FLOW)):
        reads = [EXACT] * len(inputs)
    elif is_call(eqn, Call.CONTROL_FLOW):
        changes, reads = _control_flow(rules, eqn, inputs, uses)
    elif name in lists.PRODUCTS:
        request, read = _product(rules, eqn, inputs, use)
        reads = [read] * len(inputs)
    elif eqn.primitive is op_p:
        request, reads = _our_op(rules, eqn, use)
    else:
        reads = reads_of(eqn, use)
    return PlannedEquation(
        eqn.replace(params=eqn.params | changes), Plan(inputs, tuple(reads), uses, request)
    )


def _planned_body(
    rules: Rules, jaxpr: Any, inputs: tuple[Origin, ...], uses: tuple[Use, ...]
) -> tuple[Any, list[Use]]:
    """Also gives the uses of its inputs."""

    def compute() -> tuple[Any, list[Use]]:
        body, origins = opened(jaxpr), _origins(rules, jaxpr, inputs)
        known: dict[Var, Use] = {}

        def note(variables: Sequence[Var], reads: Sequence[Use]) -> None:
            for var, read in zip(variables, reads, strict=True):
                if not isinstance(var, Literal):
                    known[var] = joined([known[var], read]) if var in known else read

        note(body.outvars, uses)
        equations = []
        for eqn in reversed(body.eqns):
            results = tuple(known.get(var, Use()) for var in eqn.outvars)
            equations.append(_planned_equation(rules.at(eqn), eqn, _read(origins, eqn.invars), results))
            if eqn.effects or any(var in known for var in eqn.outvars):
                note(eqn.invars, plan_of(equations[-1]).reads)
        return jaxprs.with_equations(jaxpr, equations[::-1], always=True), [
            known.get(var, Use()) for var in body.invars
        ]

    return _planned_bodies.get(jaxpr, (rules, inputs, uses), compute)


def planned(rules: Rules, jaxpr: Any, inputs: Sequence[Origin], uses: Sequence[Use] = ()) -> Any:
    """A copy of the jaxpr whose equations have plans. Results that `uses` doesn't cover are read exactly."""
    padding = (EXACT,) * (len(opened(jaxpr).outvars) - len(uses))
    return _planned_body(rules, with_cross_terms_marked(jaxpr), tuple(inputs), (*uses, *padding))[0]
