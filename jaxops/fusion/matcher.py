"""Chooses among the patterns' matches, and refuses those that would change the program or repeat its work."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxops.fusion.annotations import Annotations, annotations_of
from jaxops.fusion.pattern import Match, Miss, Pattern, SecondTier
from jaxops.ir.graph import Graph, UnlikeError
from jaxops.ir.jaxprs import Equation, Var, variables

# A reason of the caller's against a match that is otherwise sound.
Objection = Callable[[Match, Annotations], Miss | None]


class Refused(NamedTuple):
    op: str
    end: Equation  # Where the pattern looked.
    miss: Miss


class Accepted(NamedTuple):
    op: str
    end: Equation
    annotations: Annotations


@dataclasses.dataclass
class Found:
    matches: dict[Match, Accepted] = dataclasses.field(default_factory=dict)
    owners: dict[Equation, Match] = dataclasses.field(default_factory=dict)
    operands: set[Var] = dataclasses.field(default_factory=set)
    refused: list[Refused] = dataclasses.field(default_factory=list)


def _other_use(
    graph: Graph, found: Found, match: Match, step: Equation, steps: Collection[Equation]
) -> str | None:
    for var in step.outvars:
        if any(var is operand for operand in match.operands.values()):
            return "is also an operand"
        if any(var is result for result in match.results.values()):
            continue
        if var in graph.outputs:
            return "is also returned"
        if user := next((user for user in graph.users(var) if user not in steps), None):
            return f"is also used by {user.primitive.name}"
        if var in found.operands:
            return "is also used by another fused op"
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


def _refusal(graph: Graph, found: Found, match: Match) -> Miss | None:
    steps = set(match.steps)
    if call := _cut_rule(graph, match, steps):
        return Miss(call, "it would take a part of a function that has a derivative rule of its own")
    for step in match.steps:
        name = step.primitive.name
        if why := graph.why_kept(step):
            return Miss(step, why)
        if step.effects:
            return Miss(step, f"{name} has side effects")
        if use := _other_use(graph, found, match, step, steps):
            return Miss(step, f"the result of {name} {use}")
    return None


def _candidates(graph: Graph, pattern: Pattern, end: Equation) -> Iterator[Match | Miss]:
    try:
        yield from pattern.find(graph, end)
    except UnlikeError as error:
        yield Miss(error.at, str(error))


def _take_first(
    graph: Graph,
    found: Found,
    op: str,
    end: Equation,
    candidates: Iterable[Match | Miss],
    objection: Objection,
) -> None:
    """Notes the first candidate that is accepted, or else the first miss."""
    first = None
    for candidate in candidates:
        if isinstance(candidate, Miss):
            first = first or candidate
        elif not any(step in found.owners for step in candidate.steps):
            if not (miss := _refusal(graph, found, candidate)):
                annotations = annotations_of(graph, candidate)
                if not (miss := objection(candidate, annotations)):
                    found.matches[candidate] = Accepted(op, end, annotations)
                    found.owners.update(dict.fromkeys(candidate.steps, candidate))
                    found.operands.update(variables(candidate.operands.values()))
                    return
            first = first or (None if candidate.is_optional else miss)
    if first:
        found.refused.append(Refused(op, end, first))


def _with_ops(graph: Graph, found: Found, patterns: Sequence[Pattern], objection: Objection) -> Found:
    """An earlier pattern wins. Each goes from the last equation to the first, so its longest match wins."""
    for pattern in patterns:
        for end in reversed(graph.equations):
            is_asked = end.primitive.name in pattern.primitives if pattern.primitives else end.outvars
            if is_asked and end not in found.owners:
                _take_first(graph, found, pattern.op, end, _candidates(graph, pattern, end), objection)
    return found


def find_matches(
    graph: Graph, patterns: Sequence[Pattern], tier: SecondTier | None, objection: Objection
) -> Found:
    """The second tier sees what the ops have matched. If it takes some of their steps, they look again."""
    found, second = _with_ops(graph, Found(), patterns, objection), Found()
    ops = {step: found.matches[match].op for step, match in found.owners.items()}
    for start, candidates in tier.find(graph, ops, tier.least_elements) if tier else ():
        assert tier
        _take_first(graph, second, tier.op, start, candidates, objection)
        ops.update(dict.fromkeys(second.owners, tier.op))
    if second.matches:
        return _with_ops(graph, second, patterns, objection)
    found.refused += second.refused
    return found
