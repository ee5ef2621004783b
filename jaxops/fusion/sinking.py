"""Makes constants and masks again inside the calls that take them, where the patterns can then read them.

JAX hoists what a scan or a checkpoint closes over into its operands, so a body alone shows nothing of them.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jaxops.ir import elementwise
from jaxops.ir.axes import MOVES, VIEWS
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, body_of, carry_of, is_call, with_first_operands
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Program, Var, element_count, variables

_MOST_STEPS = 64
_CHEAP = (*MOVES, *elementwise.NAMES, "iota", "stop_gradient")
_bodies = JaxprCache()


class _Remaking(NamedTuple):
    var: Var
    steps: list[Equation]
    sources: list[Var]  # Smaller arrays, such as a batch's padding.
    stored: list[Var]


def _digest(graph: Graph, var: Var) -> bytes | None:
    """Of a stored constant that may be a mask, positions or a number. A weight is none of those."""
    array = np.asarray(graph.constants.stored[var])
    is_index = array.dtype.kind in "iu" and array.size == max(array.shape, default=1)
    if is_index or all(len(np.unique(part)) <= 2 for part in (array.flat[:64], array)):
        return hashlib.sha256(array.tobytes()).digest()
    return None


def _remaking(graph: Graph, end: Var, is_visible: Callable[[Var], bool]) -> _Remaking | None:
    """If cheap steps make it, and no gradient passes through them."""
    steps, sources, stored, seen = set[Equation](), [], [], set[tuple[Var, bool]]()

    def is_made(var: Var, is_cut: bool) -> bool:
        if isinstance(var, core.Literal) or (var, is_cut) in seen:
            return True
        seen.add((var, is_cut))
        is_cut = is_cut or not jnp.issubdtype(var.aval.dtype, jnp.inexact)
        if var in graph.constants.stored and graph.analysis(_digest, var):
            stored.append(var)
            return True
        eqn = graph.skippable(var, *_CHEAP)
        is_view = eqn and eqn.primitive.name in (*VIEWS, "convert_element_type")
        is_small = element_count(var) < element_count(end) and is_visible(var)
        if is_small and not (eqn and (is_view or var in graph.constants)):
            sources.append(var)
            return is_cut
        if eqn is None or len(steps) >= _MOST_STEPS:
            return False
        steps.add(eqn)
        return all(is_made(each, is_cut) for each in eqn.invars)

    if isinstance(end, core.Literal):  # A copy makes it a variable of the body's.
        step = core.new_jaxpr_eqn([end], [core.Var(end.aval)], lax.copy_p, {}, core.no_effects)
        return _Remaking(step.outvars[0], [step], [], []) if graph.number(end) is not None else None
    if not (end in graph.constants.stored or graph.maker(end, *_CHEAP)) or not is_made(end, False):
        return None
    return _Remaking(
        end,
        sorted(steps, key=graph.places.__getitem__),
        *(list(dict.fromkeys(each)) for each in (sources, stored)),
    )


def _signature(graph: Graph, remaking: _Remaking, sources: list[Var]) -> Hashable:
    names: dict[Var, Hashable] = {var: (sources.index(var), var.aval) for var in remaking.sources}
    names |= {var: (var.aval, graph.analysis(_digest, var)) for var in remaking.stored}
    names |= {eqn.outvars[0]: place for place, eqn in enumerate(remaking.steps)}

    def name(var: Var) -> Hashable:
        return (var.aval, np.asarray(var.val).tobytes()) if isinstance(var, core.Literal) else names[var]

    steps = (
        (eqn.primitive, tuple(eqn.params.items()), tuple(map(name, eqn.invars)), eqn.ctx)
        for eqn in remaking.steps
    )
    return name(remaking.var), *steps


def _body(graph: Graph, closed: Any, remakings: dict[int, _Remaking], sources: list[Var]) -> Program:
    body, taken = Program.of(closed), {var: core.Var(var.aval) for var in sources}
    inputs, steps, consts = list(body.invars), [], dict[Var, Any]()
    for place, remaking in remakings.items():
        made = (*remaking.stored, *(eqn.outvars[0] for eqn in remaking.steps))
        own = taken | {var: core.Var(var.aval) for var in made} | {remaking.var: inputs[place]}
        inputs[place] = core.Var(inputs[place].aval)
        consts |= {own[var]: graph.constants.stored[var] for var in remaking.stored}
        steps += [
            eqn.replace(
                invars=[own[var] if variables([var]) else var for var in eqn.invars],
                outvars=[own[eqn.outvars[0]]],
                source_info=eqn.source_info.replace(name_stack=source_info_util.NameStack()),
            )
            for eqn in remaking.steps
        ]
    return dataclasses.replace(
        Program.of(body, [*steps, *body.eqns], consts), invars=[*taken.values(), *inputs]
    )


def with_constants_inside(graph: Graph, call: Equation, is_visible: Callable[[Var], bool]) -> Equation:
    """For a jit, a checkpoint or a scan. Its body becomes a `Program`, and ignores some old operands."""
    count = carry_of(call).start if is_call(call, Call.SCAN) else len(call.invars)
    remakings = {
        place: remaking
        for place, var in enumerate(call.invars[:count])
        if (remaking := _remaking(graph, graph.resolved(var), is_visible))
    }
    sources = list(dict.fromkeys(var for remaking in remakings.values() for var in remaking.sources))
    key = tuple((place, _signature(graph, remaking, sources)) for place, remaking in remakings.items())
    body = _bodies.get(body_of(call), key, lambda: _body(graph, body_of(call), remakings, sources))
    return with_first_operands(call, body, sources)
