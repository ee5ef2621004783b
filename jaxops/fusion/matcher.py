"""Chooses among the patterns' matches, and refuses those that would change the program or repeat its work."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxops.fusion.graph import Graph
from jaxops.fusion.pattern import Match, Miss, Pattern
from jaxops.ir.jaxprs import Equation

# A reason of the caller's against a match that is otherwise sound.
Objection = Callable[[Match], Miss | None]


class Refused(NamedTuple):
    op: str
    end: Equation  # Where the candidate ended.
    miss: Miss


@dataclasses.dataclass
class Found:
    matches: dict[Match, str] = dataclasses.field(default_factory=dict)  # With their ops' names.
    owners: dict[Equation, Match] = dataclasses.field(default_factory=dict)
    refused: list[Refused] = dataclasses.field(default_factory=list)


def _other_use(graph: Graph, match: Match, step: Equation, steps: Collection[Equation]) -> str | None:
    for var in step.outvars:
        if any(var is operand for operand in match.operands.values()):
            return "is also an operand"
        if any(var is result for result in match.results.values()):
            continue
        if var in graph.outputs:
            return "is also returned"
        if user := next((user for user in graph.users(var) if user not in steps), None):
            return f"is also used by {user.primitive.name}"
    return None


def _cut_rule(graph: Graph, match: Match, steps: Collection[Equation]) -> Equation | None:
    """A call with a derivative rule that the match takes only a part of."""
    for var in match.operands.values():
        if (eqn := graph.maker(var)) and (call := graph.rule_around(eqn)) and var not in call.eqn.outvars:
            return call.eqn
    for call in filter(None, map(graph.rule_around, match.steps)):
        if any(end not in steps for end in filter(None, map(graph.maker, call.eqn.outvars))):
            return call.eqn
    return None


def _refusal(graph: Graph, match: Match, objection: Objection) -> Miss | None:
    steps = set(match.steps)
    if call := _cut_rule(graph, match, steps):
        return Miss(call, "it would take a part of a function that has a derivative rule of its own")
    for step in match.steps:
        name = step.primitive.name
        if why := graph.why_kept(step):
            return Miss(step, why)
        if step.effects:
            return Miss(step, f"{name} has side effects")
        if use := _other_use(graph, match, step, steps):
            return Miss(step, f"the result of {name} {use}")
    return objection(match)


def _first_accepted(
    graph: Graph, pattern: Pattern, end: Equation, taken: Collection[Equation], objection: Objection
) -> Match | Miss | None:
    """Or else the first miss."""
    first = None
    for candidate in pattern.find(graph, end):
        if isinstance(candidate, Miss):
            first = first or candidate
        elif not any(step in taken for step in candidate.steps):
            if (miss := _refusal(graph, candidate, objection)) is None:
                return candidate
            first = first or (None if candidate.is_optional else miss)
    return first


def find_matches(graph: Graph, patterns: Sequence[Pattern], objection: Objection) -> Found:
    """An earlier pattern wins. Each goes from the last equation to the first, so its longest match wins."""
    found = Found()
    for pattern in patterns:
        blamed = set()
        for end in reversed(graph.equations):
            if end in found.owners or not end.outvars:
                continue
            outcome = _first_accepted(graph, pattern, end, found.owners, objection)
            if isinstance(outcome, Match):
                found.matches[outcome] = pattern.op
                found.owners.update(dict.fromkeys(outcome.steps, outcome))
            elif outcome and outcome.at not in blamed:
                blamed.add(outcome.at)
                found.refused.append(Refused(pattern.op, end, outcome))
    return found
