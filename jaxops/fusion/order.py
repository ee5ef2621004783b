"""Puts fused equations among the others. One with several results may have to wait for a late operand."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend import core

from jaxops.ir.jaxprs import Equation, Var, variables


class _Queue:
    """Lets each equation through once its inputs are made, and keeps the order of effects."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        effectful = [eqn for eqn in equations if eqn.effects]
        self._earlier_effect = dict(zip(effectful[1:], effectful, strict=False))
        self.pending: set[Any] = {*effectful, *(var for eqn in equations for var in eqn.outvars)}
        self._waiting: dict[Any, list[Equation]] = collections.defaultdict(list)
        self.withdrawn: set[Equation] = set()
        self.passed: list[Equation] = []

    def offer(self, eqn: Equation) -> None:
        stack = [eqn]
        while stack:
            if (eqn := stack.pop()) in self.withdrawn:
                continue
            needs = [*variables(eqn.invars), self._earlier_effect.get(eqn)]
            if (missing := next((need for need in needs if need in self.pending), None)) is not None:
                self._waiting[missing].append(eqn)
                continue
            self.passed.append(eqn)
            for made in (eqn, *eqn.outvars):
                self.pending.discard(made)
                stack += reversed(self._waiting.pop(made, []))


def with_replacements(
    equations: Sequence[Equation], replacements: Mapping[Var, Equation]
) -> tuple[list[Equation], set[Equation]]:
    """The equations in an order that runs, with each variable made by its replacement, if it has one.

    Also gives the replacements that were left out, because an operand of theirs needs one of their results.
    """
    queue = _Queue(equations)
    displaced: dict[Equation, list[Equation]] = {}
    for eqn in equations:
        fused = dict.fromkeys(replacements[var] for var in eqn.outvars if var in replacements)
        if not fused:
            queue.offer(eqn)
        elif len(eqn.outvars) > 1:  # Something may need the others.
            queue.offer(
                eqn.replace(outvars=[core.Var(v.aval) if v in replacements else v for v in eqn.outvars])
            )
        for each in fused:
            if each not in displaced:
                queue.offer(each)
            displaced.setdefault(each, []).append(eqn)

    for each, originals in displaced.items():
        if each.outvars[0] in queue.pending:
            queue.withdrawn.add(each)
            for eqn in originals:
                queue.offer(eqn)
    return queue.passed, queue.withdrawn
