"""Says of each softmax, norm and product that wasn't fused where it is, and why."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxops.base import compat
from jaxops.fusion import patterns
from jaxops.fusion.matcher import Found
from jaxops.fusion.scopes import NearMiss
from jaxops.fusion.sites import PRODUCTS, Occurrence, line_of, site_at, why_left
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, call_kind, inner_jaxprs, is_call, trips
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation
from jaxops.ir.roots import ROOTS
from jaxops.ir.walk import contains

PUT_GRAD_OUTSIDE = "grad is inside autocast: put it outside, as in jax.grad(autocast(loss, ...))"
_inner_sites = JaxprCache()
# A site's kind, op, primitive and line.
Counted = collections.Counter[tuple[str, str, str, str]]


@dataclasses.dataclass(frozen=True)
class Account:
    steps: tuple[Equation, ...]  # The first, or the call around it, gets the mark.
    miss: NearMiss
    kind: str | None = None  # If it counts in the summary.
    primitive: str = ""
    calls: int = 1


def _primitive(graph: Graph, site: Occurrence) -> str:
    return graph.written(site.steps[0]).primitive.name


def sites_inside(call: Equation, is_opaque: Callable[[Any], bool]) -> Counted:
    """At any depth, each as often as it runs."""

    def count(body: Any) -> Counted:
        found: Counted = collections.Counter()
        if is_opaque(body) or not contains(
            body, lambda eqn: eqn.primitive.name in (*PRODUCTS, *ROOTS, "reduce_sum")
        ):
            return found
        graph = Graph(body, patterns.looked_into(), is_opaque=is_opaque)
        for eqn in graph.equations:
            if site := site_at(graph, eqn):
                found[site.kind, site.op, _primitive(graph, site), line_of(graph, eqn)] += 1
            found += sites_inside(eqn, is_opaque)
        return found

    bodies = inner_jaxprs(call) if call_kind(call) else ()
    counts = sum((_inner_sites.get(body, None, lambda body=body: count(body)) for body in bodies), Counted())  # type: ignore[misc]
    return collections.Counter({key: calls * trips(call) for key, calls in counts.items()})


def kinds_among(graph: Graph, steps: Iterable[Equation], is_opaque: Callable[[Any], bool]) -> dict[str, int]:
    """How many of each kind in the summary these steps hold."""
    counts = collections.Counter[str]()
    for eqn in steps:
        counts.update([site.kind] if (site := site_at(graph, eqn)) else ())
        for (kind, *_), calls in sites_inside(eqn, is_opaque).items():
            counts[kind] += calls
    return dict(counts)


def why_shut(graph: Graph, call: Equation) -> str | None:
    """Why fusion doesn't look into a call at all."""
    if is_call(call, Call.CUSTOM_RULE):
        return "it is inside a function with a derivative rule of its own"
    return graph.why_kept(call)


def accounts(
    graph: Graph, found: Found, is_opaque: Callable[[Any], bool], is_differentiated: bool
) -> Iterator[Account]:
    """The near misses come too. The backward of a `grad` inside autocast isn't counted."""
    refusals = {each.end: each for each in reversed(found.refused)}
    blamed = set()

    def near_miss(eqn: Equation, op: str, at: Equation, why: str) -> NearMiss:
        is_under_grad = (is_differentiated or compat.is_differentiated(eqn)) and not graph.why_kept(at)
        return NearMiss(
            op, line_of(graph, at), PUT_GRAD_OUTSIDE if is_under_grad and op != "softmax" else why
        )

    for eqn in graph.equations:
        if eqn in found.owners:
            continue
        if (site := site_at(graph, eqn)) and not compat.is_transposed(eqn):
            own = [each for each in found.refused if each.end is eqn] if eqn in refusals else []
            refused = next((each for each in own if each.op == site.op or site.kind == "norms"), None)
            op, at, why = (
                (refused.op, refused.miss.at, refused.miss.why) if refused else (site.op, eqn, why_left(site))
            )
            blamed.add((op, at))
            if kept := next(filter(graph.why_kept, site.steps), None):
                at, why = kept, graph.why_kept(kept) or why
            yield Account(site.steps, near_miss(eqn, op, at, why), site.kind, _primitive(graph, site))
        elif call_kind(eqn) and (why := why_shut(graph, eqn) or "") and not compat.is_transposed(eqn):
            for (kind, op, primitive, line), calls in sites_inside(eqn, is_opaque).items():
                yield Account((eqn,), NearMiss(op, line or line_of(graph, eqn), why), kind, primitive, calls)
    for op, end, miss in found.refused:
        if (op, miss.at) not in blamed:
            blamed.add((op, miss.at))
            yield Account((end,), near_miss(end, op, miss.at, miss.why))
