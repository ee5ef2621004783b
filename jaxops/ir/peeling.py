"""Moves the last product of a `jit` or a checkpoint out of it, with the steps that follow it there."""

import dataclasses
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxops.ir.axes import MOVES
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, body_of, inner_jaxprs, is_call, is_plain_jit, with_results
from jaxops.ir.jaxprs import Equation, Program, Var, element_count, inlined, live_equations, variables
from jaxops.ir.spellings import ANNOTATIONS
from jaxops.ir.walk import contains

_LONGEST_TAIL, _DEEPEST = 32, 8
_FREE = (*MOVES, *ANNOTATIONS, "convert_element_type", "iota")
_splits = JaxprCache()


def _is_product(eqn: Equation) -> bool:
    return eqn.primitive.name == "dot_general"


def _tail(body: Program, end: Var, depth: int) -> tuple[Program, list[Equation]] | None:
    """The steps from a product to `end`, in a copy of the body where no call holds that product."""
    steps: list[Equation] = []
    while len(steps) < _LONGEST_TAIL:
        eqn = next((eqn for eqn in reversed(body.eqns) if end in eqn.outvars), None)
        if eqn is None:
            return None
        if any(contains(inner, _is_product) for inner in inner_jaxprs(eqn)):
            if not (peeled := with_last_product_outside(eqn, eqn.outvars.index(end), depth - 1)):
                return None
            (parts, consts), place = inlined(eqn, peeled), body.eqns.index(eqn)
            body = Program.of(body, [*body.eqns[:place], *parts, *body.eqns[place + 1 :]], consts)
            continue
        if eqn.effects or len(eqn.outvars) > 1:
            return None
        steps.insert(0, eqn)
        if _is_product(eqn):
            return body, steps
        sources = [var for var in variables(eqn.invars) if var.aval.dtype != bool]
        broadcast = {each.outvars[0] for each in body.eqns if each.primitive.name == "broadcast_in_dim"}
        end = max(sources, key=lambda var: (element_count(var), var not in broadcast), default=None)
    return None


def _split(closed: Any, place: int, depth: int) -> tuple[Program, Program] | None:
    """A head with the other results first, and a tail that also takes the rest of the head's."""
    end = Program.of(closed).outvars[place]
    if isinstance(end, Literal) or not (found := _tail(Program.of(closed), end, depth)):
        return None
    body, steps = found
    # A view of a weight is made again outside, or the call would return a copy.
    outside, given = set(steps), {*body.invars, *body.constvars}
    free = set(given)
    for eqn in body.eqns:
        is_free = eqn.primitive.name in _FREE and free.issuperset(variables(eqn.invars))
        free.update(eqn.outvars if is_free else ())
        outside.update([eqn] if is_free or eqn.primitive.name == "broadcast_in_dim" else [])
    tail = live_equations([eqn for eqn in body.eqns if eqn in outside], [end])
    given.update(var for eqn in tail for var in eqn.outvars)
    between = dict.fromkeys(var for eqn in tail for var in variables(eqn.invars) if var not in given)
    results = [*body.outvars[:place], *body.outvars[place + 1 :], *between]
    if steps[0] in (head := live_equations(body.eqns, results)):
        return None
    return (
        dataclasses.replace(body, eqns=head, outvars=results),
        dataclasses.replace(body, invars=[*body.invars, *between], eqns=tail, outvars=[end]),
    )


def with_last_product_outside(call: Equation, place: int, depth: int = _DEEPEST) -> Program | None:
    """What the call computes, as a shorter call and then the steps that make the result at `place`."""
    if not depth or not (is_call(call, Call.CHECKPOINT) or (is_call(call, Call.JIT) and is_plain_jit(call))):
        return None
    closed = body_of(call)
    if not (split := _splits.get(closed, place, lambda: _split(closed, place, depth))):
        return None
    head, tail = split
    others = [var for var in call.outvars if var is not call.outvars[place]]
    shorter = with_results(call, head, [*others, *tail.invars[len(head.invars) :]]).replace(
        invars=list(head.invars),
        source_info=call.source_info.replace(name_stack=source_info_util.NameStack()),
    )
    results = [*others[:place], *tail.outvars, *others[place:]]
    return dataclasses.replace(tail, invars=head.invars, eqns=[shorter, *tail.eqns], outvars=results)
