"""A jaxpr with one equation in place of each match."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from jax.extend.core import Primitive

from jaxops.base.sources import user_line
from jaxops.fusion import patterns
from jaxops.fusion.graph import Graph
from jaxops.fusion.matcher import Objection, Refused, find_matches
from jaxops.fusion.nesting import NestedCall
from jaxops.fusion.order import with_replacements
from jaxops.fusion.pattern import Match, Miss
from jaxops.fusion.scopes import NearMiss, marked
from jaxops.ir.jaxprs import Equation, Program, live_equations, opened

# Only autocast's interpreter sees it. Its parameter is the match.
fused_p = Primitive("jaxops_fused")


def _jits_around(graph: Graph, eqn: Equation) -> list[NestedCall]:
    """Outermost first, down to any custom rule: that is taken whole or not at all."""
    return list(itertools.takewhile(lambda call: not call.function, graph.nesting.enclosing(eqn)))


def _placed_here(graph: Graph, matches: Iterable[Match]) -> tuple[list[Match], set[NestedCall]]:
    """The matches to run in this jaxpr, and the jitted calls to inline for them.

    One that lies within any other call is found again there, once for all the calls of that function. That
    goes only for functions with a product: autocast takes the others whole, as elementwise steps.
    """
    within: dict[NestedCall | None, list[Match]] = collections.defaultdict(list)
    products = (eqn for eqn in graph.equations if eqn.primitive.name == "dot_general")
    layers = {call for eqn in products for call in graph.nesting.enclosing(eqn)}
    for match in matches:
        levels = zip(*(_jits_around(graph, step) for step in match.steps), strict=False)
        shared = [calls[0] for calls in levels if len(set(calls)) == 1 and calls[0] in layers]
        within[shared[-1] if shared else None].append(match)

    here, inlined = within.pop(None, []), set()
    for match in here:  # It grows on the way.
        cut = [call for step in match.steps for call in _jits_around(graph, step)]
        for var in match.operands.values():
            if source := graph.maker(var):
                cut += [call for call in _jits_around(graph, source) if var not in call.eqn.outvars]
        inlined.update(cut)
        here += [inner for call in cut for inner in within.pop(call, [])]
    return here, inlined


def _fused(match: Match) -> Equation:
    operands, results = list(match.operands.values()), list(match.results.values())
    return match.steps[-1].replace(
        primitive=fused_p, invars=operands, outvars=results, params={"match": match}
    )


def _near_miss(graph: Graph, refused: Refused) -> NearMiss:
    at, calls = refused.miss.at, graph.nesting.enclosing(refused.miss.at)
    tracebacks = [eqn.source_info.traceback for eqn in (at, *(call.eqn for call in reversed(calls)))]
    return NearMiss(refused.op, user_line(tracebacks), refused.miss.why)


def rewritten(
    jaxpr: Any,
    why_kept: Callable[[Equation], str | None],
    objection: Objection,
    is_opaque: Callable[[Any], bool],
) -> Program:
    """`why_kept` and `is_opaque` are as in `Graph`."""
    functions = dict.fromkeys(function for pattern in patterns.PATTERNS for function in pattern.looks_into)
    graph = Graph(jaxpr, functions, why_kept, is_opaque)
    found = find_matches(graph, patterns.PATTERNS, objection)
    here, inlined = _placed_here(graph, found.matches)
    fused = {match: _fused(match) for match in here}
    equations, circular = with_replacements(
        list(graph.nesting.equations(inlined.__contains__)),
        {var: eqn for eqn in fused.values() for var in eqn.outvars},
    )
    for match in [match for match in here if fused[match] in circular]:
        del fused[match]
        miss = Miss(match.steps[-1], "one of its operands needs one of its results")
        found.refused.append(Refused(found.matches[match], miss.at, miss))

    misses: dict[Equation, list[NearMiss]] = {}
    for refused in found.refused:
        shut = (call.eqn for call in graph.nesting.enclosing(refused.end) if call not in inlined)
        owner = found.owners.get(refused.end)
        carrier = fused[owner] if owner in fused else next(shut, refused.end)
        misses.setdefault(carrier, []).append(_near_miss(graph, refused))
    live = live_equations(equations, opened(jaxpr).outvars)
    return Program.of(
        jaxpr, [marked(eqn, misses[eqn]) if eqn in misses else eqn for eqn in live], graph.nesting.consts
    )
