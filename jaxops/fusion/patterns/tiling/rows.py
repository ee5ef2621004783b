"""Follows one axis through a region, and proves that its steps treat the rows along it apart."""

import collections
from collections.abc import Iterable, Sequence

from jax.extend.core import Literal

from jaxops.fusion.patterns.tiling.flat import Flat, OwnRule
from jaxops.fusion.patterns.tiling.linearity import is_linear, is_zero, scales_with_its_cotangent
from jaxops.fusion.patterns.tiling.links import Cut, crossed
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ops.tiled.work import End

_RULE_MIXES = "its derivative rule mixes the rows"


def _paired(rule: OwnRule, step: Equation) -> tuple[list[Var], list[Var]]:
    """The step's arrays that the derivative's inputs are laid out like, and those for its results."""
    varied, floats = [step.invars[i] for i in rule.varied], [step.outvars[i] for i in rule.floats]
    seeds, derived = (floats, varied) if rule.is_reverse else (varied, floats)
    return [*step.invars, *seeds], [*step.outvars, *derived]


class RowAxis:
    """A variable has the rows, or is a block's part of a reduction over them, or is the same in each block.

    It raises UnlikeError if they are mixed.
    """

    def __init__(self, flat: Flat, seed: Var, dim: int, may_pad: bool) -> None:
        """With `may_pad`, a slice may drop a few rows, which then run on with made-up values."""
        self._may_pad = may_pad
        self.count: int = seed.aval.shape[dim]
        self.cuts: dict[Var, Cut] = {}
        self.ends: dict[Var, End] = {}
        self._touching: dict[Var, list[tuple[Equation, int, Equation]]] = collections.defaultdict(list)
        self._alike: dict[Var, list[tuple[Var, Equation]]] = collections.defaultdict(list)
        self._reducing: dict[Equation, End] = {}
        self._derived: set[OwnRule] = set()
        self._add(flat)
        for step, rule in flat.rules.items():
            self._add_derivative(rule, step)
        self.cuts[seed] = Cut(dim, 1, self.count, 1)
        self._spread([seed])
        self._find_parts(flat, may_round=False)
        for var in flat.program.outvars:
            if not (self.end_of(var) or ((cut := self.cut_of(var)) and cut.is_within(self.count))):
                raise UnlikeError(
                    flat.blamed[flat.program.eqns[-1]], "its results don't all have the same rows"
                )

    def cut_of(self, var: Var) -> Cut | None:
        return None if isinstance(var, Literal) else self.cuts.get(var)

    def end_of(self, var: Var) -> End | None:
        return None if isinstance(var, Literal) else self.ends.get(var)

    def follow_derivative(self, rule: OwnRule, step: Equation) -> None:
        """For a rule inside a rule, which only a second derivative needs."""
        if rule not in self._derived:
            before = list(map(self.cut_of, (*step.invars, *step.outvars)))
            self._add_derivative(rule, step)
            self._spread(var for var in (*step.invars, *step.outvars) if self.cut_of(var))
            if before != list(map(self.cut_of, (*step.invars, *step.outvars))):
                raise UnlikeError(rule.blamed, _RULE_MIXES)
            self._check_derivative(rule, step)

    def _add(self, flat: Flat) -> None:
        for eqn in flat.program.eqns:
            if rule := flat.rules.get(eqn):
                self._add(rule.body)
                inner = rule.body.program
                self._tie([*inner.invars, *inner.outvars], [*eqn.invars, *eqn.outvars], rule)
                continue
            for place, var in enumerate((*eqn.invars, *eqn.outvars)):
                if not isinstance(var, Literal):
                    self._touching[var].append((eqn, place, flat.blamed[eqn]))

    def _add_derivative(self, rule: OwnRule, step: Equation) -> None:
        self._derived.add(rule)
        self._add(rule.derivative)
        inner, (inputs, results) = rule.derivative.program, _paired(rule, step)
        self._tie([*inner.invars, *inner.outvars], [*inputs, *results], rule)

    def _tie(self, inner: Sequence[Var], outer: Sequence[Var], rule: OwnRule) -> None:
        for pair in zip(inner, outer, strict=True):
            for one, other in (pair, pair[::-1]):
                if not isinstance(one, Literal):
                    self._alike[one].append((other, rule.blamed))

    def _spread(self, starts: Iterable[Var]) -> None:
        def note(var: Var, cut: Cut, blamed: Equation, why: str) -> None:
            is_padded = self._may_pad and cut.is_within(self.count) and 2 * cut.extent >= self.count
            fits = is_padded or cut.has_all(self.count)
            if isinstance(var, Literal) or self.cuts.get(var, cut) != cut or not fits:
                raise UnlikeError(blamed, why)
            if var not in self.cuts:
                self.cuts[var] = cut
                queue.append(var)

        for var in (queue := list(starts)):
            for other, blamed in self._alike[var]:
                note(other, self.cuts[var], blamed, _RULE_MIXES)
            for eqn, place, blamed in self._touching[var]:
                why = f"{eqn.primitive.name} mixes the rows"
                if not (found := crossed(eqn, place, self.cuts[var], self.count)):
                    raise UnlikeError(blamed, why)
                for other, cut in found[0].items():
                    note((*eqn.invars, *eqn.outvars)[other], cut, blamed, why)
                if found[1]:
                    self._reducing[eqn] = found[1]

    def _find_parts(self, flat: Flat, may_round: bool) -> None:
        for eqn in flat.program.eqns:
            if parts := [var for var in eqn.invars if self.end_of(var)]:
                rounds = eqn.outvars[0].aval.dtype.itemsize < parts[0].aval.dtype.itemsize
                if (
                    any(self.ends[var] is not End.SUM for var in parts)
                    or any(map(self.cut_of, (*eqn.invars, *eqn.outvars)))
                    or not is_linear(flat, eqn, self.ends)
                    or (rounds and not may_round)
                ):
                    raise UnlikeError(
                        flat.blamed[eqn],
                        f"{eqn.primitive.name} needs a reduction over all the rows, so it mixes them",
                    )
                self.ends |= dict.fromkeys(eqn.outvars, End.SUM)
            elif rule := flat.rules.get(eqn):
                self._find_parts(rule.body, may_round=True)
                for inner, outer in zip(rule.body.program.outvars, eqn.outvars, strict=True):
                    if self.end_of(inner) not in (None, End.SUM):
                        raise UnlikeError(rule.blamed, _RULE_MIXES)
                    self.ends |= {outer: End.SUM} if self.end_of(inner) else {}
                if rule in self._derived:
                    self._check_derivative(rule, eqn)
            elif eqn in self._reducing:
                self.ends[eqn.outvars[0]] = self._reducing[eqn]
        for var in variables(flat.program.outvars):
            if var in self.ends and var in self.cuts:
                raise UnlikeError(flat.blamed[flat.program.eqns[-1]], _RULE_MIXES)

    def _check_derivative(self, rule: OwnRule, step: Equation) -> None:
        flat, count = rule.derivative, len(step.outvars)
        self._find_parts(flat, may_round=True)
        cuts = list(filter(None, map(self.cut_of, (*step.invars, *step.outvars))))
        # A row that a slice drops has a cotangent of 0. A value that the blocks share has a part in each.
        if not (cuts and all(cut.is_exactly(self.count) for cut in cuts)) and not scales_with_its_cotangent(
            rule
        ):
            raise UnlikeError(rule.blamed, "its derivative rule isn't linear, and would see only some rows")
        for place, (inner, outer) in enumerate(
            zip(flat.program.outvars, _paired(rule, step)[1], strict=True)
        ):
            is_gradient = rule.is_reverse and place >= count
            expected = (
                (End.SUM if cuts and not self.cut_of(outer) else None) if is_gradient else self.end_of(outer)
            )
            if self.end_of(inner) is not expected and not is_zero(flat, inner):
                raise UnlikeError(rule.blamed, _RULE_MIXES)
