"""A jaxpr with one equation in place of each match."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax.extend.core import Primitive

from jaxops.fusion import patterns
from jaxops.fusion.accounts import Account, accounts, kinds_among, sites_inside, why_shut
from jaxops.fusion.matcher import Found, Objection, Refused, find_matches
from jaxops.fusion.order import with_replacements
from jaxops.fusion.pattern import Match, Miss, SecondTier
from jaxops.fusion.scopes import Left, marked
from jaxops.fusion.sinking import with_constants_inside
from jaxops.ir.calls import Call, body_of, call_kind, inner_jaxprs, is_call
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Program, Var, element_count, live_equations, opened
from jaxops.ir.nesting import NestedCall
from jaxops.ir.softmax.finding import Purpose, softmax_at
from jaxops.ir.walk import contains

Placed = TypeVar("Placed", bound=Match | Account)
# Only autocast's interpreter sees it. Its parameters are the match, its annotations, and what a region holds.
fused_p = Primitive("jaxops_fused")


def _jits_around(graph: Graph, eqn: Equation) -> list[NestedCall]:
    """Outermost first, down to any custom rule: that is taken whole or not at all."""
    return list(itertools.takewhile(lambda call: not call.function, graph.enclosing(eqn)))


def _has_product(eqn: Equation) -> bool:
    def is_product(eqn: Equation) -> bool:
        return eqn.primitive.name in ("conv_general_dilated", "dot_general")

    return is_product(eqn) or bool(
        call_kind(eqn) and any(contains(body, is_product) for body in inner_jaxprs(eqn))
    )


def _layers(graph: Graph) -> set[NestedCall]:
    """The calls that autocast fuses on their own. It takes those without a product whole."""
    products = (eqn for eqn in graph.equations if _has_product(eqn))
    return {call for eqn in products for call in graph.enclosing(eqn) if not graph.why_kept(call.eqn)}


def _placed_here(graph: Graph, found: Found, items: Iterable[Placed]) -> tuple[list[Placed], set[NestedCall]]:
    """The matches and accounts that belong to this jaxpr, and the jitted calls to inline for them.

    One that lies within a layer is found again there, once for all the calls of that function.
    """
    within: dict[NestedCall | None, list[Placed]] = collections.defaultdict(list)
    layers = graph.analysis(_layers)
    for item in items:
        levels = zip(*(_jits_around(graph, step) for step in item.steps), strict=False)
        shared = [calls[0] for calls in levels if len(set(calls)) == 1 and calls[0] in layers]
        within[shared[-1] if shared else None].append(item)

    here, inlined = within.pop(None, []), set()
    for item in here:  # It grows on the way.
        cut = [call for step in item.steps for call in _jits_around(graph, step)]
        for var in found.matches[item].annotations.operands.values() if isinstance(item, Match) else ():
            if source := graph.written_maker(var):
                cut += [call for call in _jits_around(graph, source) if var not in call.eqn.outvars]
        inlined.update(cut)
        here += [inner for call in cut for inner in within.pop(call, [])]
    return here, inlined


def _fused(graph: Graph, found: Found, match: Match, is_opaque: Callable[[Any], bool]) -> Equation:
    op, _, annotations = found.matches[match]
    return match.steps[-1].replace(
        primitive=fused_p,
        invars=list(annotations.operands.values()),
        outvars=list(match.results.values()),
        params={
            "match": match,
            "annotations": annotations,
            "kinds": kinds_among(graph, match.steps, is_opaque) if op == patterns.TILING.op else None,
        },
    )


def _read(
    read_with: Callable[..., Graph], tier: SecondTier | None, objection: Objection
) -> tuple[Graph, Found]:
    """A loss may need the last product of a call. That moves out only if the loss then fuses, or is tiled."""
    graph = read_with()
    found = find_matches(graph, patterns.PATTERNS, tier, objection)
    softmaxes = (graph.analysis(softmax_at, each.end) for each in found.refused)
    calls = [each.call for each in softmaxes if each and each.call and each.purpose is Purpose.LOSS]
    calls += [
        (eqn, var)
        for eqn in graph.equations
        if tier and call_kind(eqn)
        for var in eqn.outvars
        if element_count(var) >= tier.least_elements
        and var not in graph.outputs
        and _is_new_in_shape(var, eqn)
    ]
    if peeled := [
        (body_of(call), call.outvars.index(var))
        for call, var in calls
        if is_call(call, Call.JIT | Call.CHECKPOINT)
    ]:
        again = find_matches(other := read_with(peeled), patterns.PATTERNS, tier, objection)
        before, after = (
            sum(each.op in ("linear_cross_entropy", patterns.TILING.op) for each in one.matches.values())
            for one in (found, again)
        )
        if after > before:
            return other, again
    return graph, found


def _is_new_in_shape(result: Var, call: Equation) -> bool:
    """A layer gives an array like one that it takes."""
    return all(var.aval.shape != result.aval.shape for var in call.invars if hasattr(var.aval, "shape"))


def _with_accounts(
    graph: Graph, equations: Sequence[Equation], carried: dict[Equation, list[Account]]
) -> list[Equation]:
    turns, results = itertools.cycle((0, 1)), []
    for eqn in equations:
        counts = collections.Counter[tuple[str, str]]()
        for account in carried.get(eqn, ()):
            counts.update({(account.kind, account.primitive): account.calls} if account.kind else {})
        turn = next(turns) if counts else 0
        left = (Left(*key, calls, turn) for key, calls in counts.items())
        results.append(
            marked(eqn, (account.miss for account in carried[eqn]), left) if eqn in carried else eqn
        )
    return results


def rewritten(
    jaxpr: Any,
    why_kept: Callable[[Equation], str | None],
    objection: Objection,
    is_opaque: Callable[[Any], bool],
    is_differentiated: bool = False,
    is_backward: bool = False,
    tiles: bool = True,
) -> Program:
    """`why_kept` and `is_opaque` are as in `Graph`. The next two say whether `grad` made the jaxpr."""
    read_with = functools.partial(Graph, jaxpr, patterns.looked_into(), why_kept, is_opaque)
    graph, found = _read(
        read_with, patterns.TILING if tiles and not (is_differentiated or is_backward) else None, objection
    )
    while True:
        told = () if is_backward else accounts(graph, found, is_opaque, is_differentiated)
        here, inlined = _placed_here(graph, found, [*found.matches, *told])
        fused = {match: _fused(graph, found, match, is_opaque) for match in here if isinstance(match, Match)}
        written = [
            each
            for eqn in graph.nesting.equations(inlined.__contains__)
            for each in (*graph.helpers.get(eqn, ()), eqn)
        ]
        equations, circular = with_replacements(
            written, {var: eqn for eqn in fused.values() for var in eqn.outvars}
        )
        if not circular:
            break
        for match in [match for match, eqn in fused.items() if eqn in circular]:
            op, end, _ = found.matches.pop(match)
            found.owners = {step: owner for step, owner in found.owners.items() if owner is not match}
            found.refused.append(
                Refused(op, end, Miss(match.steps[-1], "one of its operands needs one of its results"))
            )

    carried: dict[Equation, list[Account]] = {}
    for account in (each for each in here if isinstance(each, Account)):
        first = account.steps[0]
        shut = (call.eqn for call in graph.enclosing(first) if call not in inlined)
        owner = fused.get(found.owners[first]) if first in found.owners else None
        carried.setdefault(owner or next(shut, graph.written(first)), []).append(account)

    def is_visible(var: Var) -> bool:
        source = graph.maker(var)
        if source is None:
            return var not in graph.nesting.consts
        shut = next(
            (call.eqn for call in graph.enclosing(source) if call not in inlined), graph.written(source)
        )
        return var in shut.outvars

    def is_fused_inside(eqn: Equation) -> bool:
        if not is_call(eqn, Call.EXTENSIBLE) or why_shut(graph, eqn) or is_opaque(opened(body_of(eqn))):
            return False
        call = graph.nesting.calls.get(eqn)
        if call or _has_product(eqn):
            return not call or call in graph.analysis(_layers)
        return bool(sites_inside(eqn, is_opaque))

    equations = [
        with_constants_inside(graph, new, is_visible) if is_fused_inside(old) else new
        for old, new in zip(equations, _with_accounts(graph, equations, carried), strict=True)
    ]
    return Program.of(jaxpr, live_equations(equations, opened(jaxpr).outvars), graph.nesting.consts)
