"""Puts back the sharding constraints and the names for checkpoints that lie among a match's steps."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, P, lax
from jax.ad_checkpoint import checkpoint_name

from jaxops.fusion.pattern import Match
from jaxops.ir.axes import Layout, across
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ir.terms import Term

Shardings = dict[str, list[jax.NamedSharding]]


@dataclasses.dataclass
class Annotations:
    operands: dict[str, Var]  # After any that the program has right on them.
    # Each goes on the operand or the result of that name, along the axes that it shares with them.
    operand_shardings: Shardings = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    result_shardings: Shardings = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    operand_names: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    op_names: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # For `Op.checkpoint_names`.
    unstored: list[Equation] = dataclasses.field(default_factory=list)  # Names of what the op never stores.

    def on_operand(self, name: str, array: Array) -> Array:
        for operand, label in self.operand_names:
            array = checkpoint_name(array, label) if operand == name else array
        return _constrained(array, self.operand_shardings.get(name, ()))

    def on_result(self, name: str, array: Array) -> Array:
        return _constrained(array, self.result_shardings.get(name, ()))


def _constrained(array: Array, shardings: Sequence[jax.NamedSharding]) -> Array:
    for sharding in shardings:
        array = lax.with_sharding_constraint(array, sharding)
    return array


def _layouts(graph: Graph, steps: Sequence[Equation], start: Var) -> dict[Var, Layout]:
    """Of the steps' variables, by the axes of one of them."""
    touching = collections.defaultdict(list)
    for eqn in steps:
        for var in variables((*eqn.invars, *eqn.outvars)):
            touching[var].append(eqn)
    known, queue = {start: Layout.of(start)}, [start]
    for var in queue:
        for eqn in touching[var]:
            own = (*eqn.invars, *eqn.outvars)
            place = next(place for place, each in enumerate(own) if each is var)
            for other, layout in zip(own, across(eqn, place, known[var]), strict=True):
                if layout and variables([other]) and other not in known:
                    known[other] = layout
                    queue.append(other)
    return known


def _spec(constraint: Equation, own: Layout, other: Layout, replicates: bool) -> P | None:
    """For the dimensions of `other` that start as one of the constrained array's does."""

    def start(axes: Any) -> Any:
        return axes and (axes[0].origin, axes[0].stride * axes[0].size)

    pairs = zip(own.dims, (*constraint.params["sharding"].spec, *[None] * len(own.dims)), strict=False)
    given = {start(dim): each for dim, each in pairs if dim and (each or replicates)}
    entries = [given.pop(start(dim), P.UNCONSTRAINED) for dim in other.dims]
    return P(*entries) if any(each is not P.UNCONSTRAINED for each in entries) else None


def annotations_of(graph: Graph, match: Match) -> Annotations:
    found = Annotations(dict(match.operands))
    if not graph.has_annotations:
        return found
    operands = set(variables(match.operands.values()))
    steps = graph.leading_to(
        match.results.values(), lambda var: var not in operands and var not in graph.constants
    )
    inner: dict[Equation, Var] = {}
    for eqn in steps:
        for place, var in enumerate(eqn.invars):
            dropped = graph.dropped_before(eqn, place)
            if dropped and var in operands:
                found.operands |= {
                    name: dropped[0].outvars[0] for name, own in match.operands.items() if own is var
                }
            elif dropped and var not in graph.constants:
                inner |= dict.fromkeys(dropped, var)
    for eqn, var in inner.items():
        if eqn.primitive.name == "name":
            _add_name(graph, match, found, eqn, var)
        elif eqn.primitive.name == "sharding_constraint":
            layouts = _layouts(graph, steps, var)
            for named, shardings in (
                (match.operands, found.operand_shardings),
                (match.results, found.result_shardings),
            ):
                for name, each in named.items():
                    # A weight that was made whole along an axis would have its gradient sent to every device.
                    layout = layouts.get(each) if variables([each]) else None
                    if (
                        layout
                        and (spec := _spec(eqn, layouts[var], layout, named is match.results)) is not None
                    ):
                        shardings[name].append(eqn.params["sharding"].update(spec=spec))
    return found


def _add_name(graph: Graph, match: Match, found: Annotations, eqn: Equation, var: Var) -> None:
    label, sources = eqn.params["name"], [term.var for term in Term(graph, var, Layout.of(var)).sources()]
    if var in match.saves:
        found.op_names += [(key, label) for key in match.saves[var]]
    elif names := [name for name, own in match.operands.items() if any(own is each for each in sources)]:
        found.operand_names.append((names[0], label))
    else:
        found.op_names.append(("", label))
        found.unstored.append(eqn)
