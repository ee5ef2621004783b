"""A region with its axes of rows, its operands and its results."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Literal

from jaxops.fusion.patterns.tiling.flat import Flat, Flattening
from jaxops.fusion.patterns.tiling.linearity import scales_with_its_cotangent
from jaxops.fusion.patterns.tiling.lookups import respelling
from jaxops.fusion.patterns.tiling.region import THINNEST_SLICE, Span
from jaxops.fusion.patterns.tiling.rows import RowAxis
from jaxops.fusion.patterns.tiling.shortening import RowShape
from jaxops.ir.graph import Graph, UnlikeError
from jaxops.ir.jaxprs import Equation, Var, element_count, live_equations, variables
from jaxops.ops.tiled.work import End


@dataclasses.dataclass(frozen=True, eq=False)
class RowRegion:
    span: Span
    # Each step has its own variables for what it reads from outside, since two may cut one array differently.
    flat: Flat
    sources: Sequence[Var]  # The graph's, for the program's inputs.
    own: dict[Var, Var]  # The program's, for the graph's that the steps make.
    scalars: dict[Var, Any]  # The graph's constants that the program has as literals.
    axes: Sequence[RowAxis]
    signature: Hashable

    @functools.cached_property
    def operands(self) -> dict[tuple[Var, RowShape], str]:
        """Those with the most axes of rows come first, and so keep their shardings."""
        keys = dict.fromkeys(zip(self.sources, map(self.unfolded, self.flat.program.invars), strict=True))
        ordered = sorted(keys, key=lambda key: (-len(set(key[1].labels) - {None}), None not in key[1].labels))
        return {key: f"in{place}" for place, key in enumerate(ordered)}

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The operand for each of the program's inputs."""
        pairs = zip(self.sources, self.flat.program.invars, strict=True)
        return [self.operands[source, self.unfolded(var)] for source, var in pairs]

    @property
    def results(self) -> dict[str, Var]:
        return {f"out{place}": var for place, var in enumerate(self.span.results)}

    @property
    def nonlinear_rules(self) -> list[Equation]:
        """The steps whose rules must see whole cotangents, as they are."""
        return [step for step, rule in self.flat.rules.items() if not scales_with_its_cotangent(rule)]

    def operands_before(self, step: Equation) -> frozenset[str]:
        program = self.flat.program
        read = {var for eqn in live_equations(program.eqns, step.outvars) for var in variables(eqn.invars)}
        return frozenset(name for name, var in zip(self.inputs, program.invars, strict=True) if var in read)

    def unfolded(self, var: Var) -> RowShape:
        return RowShape.of(var, self.axes)

    def end_of(self, result: Var) -> End | None:
        return next(filter(None, (rows.end_of(self.own[result]) for rows in self.axes)), None)

    @property
    def counts(self) -> list[int]:
        return [rows.count for rows in self.axes]

    @property
    def width(self) -> int:
        large = self.unfolded(self.own[self.span.products[0].outvars[0]])
        return math.prod(large.with_rows([1] * len(self.axes)))


def _units(graph: Graph, steps: Sequence[Equation]) -> list[tuple[Equation, Equation]]:
    """The graph has laid JAX's functions open. Here each is one call again, with its rule."""
    last = {graph.rule_around(step): step for step in steps}
    return [
        (call.eqn.replace(invars=list(map(graph.resolved, call.eqn.invars))) if call else step, step)
        for step in steps
        if not (call := graph.rule_around(step)) or last[call] is step
    ]


def _flat(graph: Graph, span: Span) -> tuple[Flat, list[Var], dict[Var, Var]]:
    flattening, own, sources = Flattening(), dict[Var, Var](), dict[Var, Var]()

    def read(var: Var) -> Var:
        if isinstance(var, Literal):
            return var
        if var in own:
            return own[var]
        if not var.aval.shape and (scalar := graph.constants.scalar(var)) is not None:
            return Literal(scalar[()], jax.core.ShapedArray((), var.aval.dtype, var.aval.weak_type))
        sources[new := core.Var(var.aval)] = var
        return new

    for eqn, blamed in _units(graph, span.steps):
        inputs = list(map(read, eqn.invars))
        spelling = respelling(eqn, graph.maker, graph.constants)
        made = (
            flattening.add_jaxpr(spelling, inputs, blamed, ())
            if spelling
            else flattening.add(eqn, inputs, blamed)
        )
        own.update(zip(eqn.outvars, made, strict=True))
    return flattening.finished(list(sources), [own[var] for var in span.results]), list(sources.values()), own


def _axes(flat: Flat, firsts: Sequence[Var]) -> list[RowAxis]:
    """Any dimension of a large value may be one. If none is, it raises the first one's reason."""
    whole, shapes = element_count(firsts[0]), dict[tuple[int, ...], Var]()
    for var in (*firsts, *(var for eqn in flat.program.eqns for var in eqn.outvars)):
        if THINNEST_SLICE * element_count(var) > whole:
            shapes.setdefault(var.aval.shape, var)
    axes: list[RowAxis] = []
    refusals = []

    def try_along(var: Var, dim: int, may_pad: bool) -> None:
        if not any((cut := rows.cut_of(var)) and cut.dim == dim for rows in axes):
            try:
                rows = RowAxis(flat, var, dim, may_pad)
            except UnlikeError as error:
                refusals.append(error)
            else:
                axes.extend([rows] if all(map(rows.cut_of, firsts)) else [])

    for may_pad in (False, True):
        for shape, var in shapes.items():
            for dim, size in enumerate(shape):
                # Padding wastes work, so it is only for an axis that allows finer blocks.
                if size > max([1, *(rows.count for rows in axes if may_pad)]):
                    try_along(var, dim, may_pad)
    if not axes:
        first = flat.blamed[flat.program.eqns[0]]
        raise next(iter(refusals), UnlikeError(first, "its products have no rows in common"))
    return axes


def row_region(graph: Graph, span: Span) -> RowRegion:
    """Raises UnlikeError if there is no axis along which the steps treat rows apart."""
    flat, sources, own = _flat(graph, span)
    axes = _axes(flat, [own[product.outvars[0]] for product in span.products])

    def function_of(step: Equation) -> Any:
        return (call := graph.rule_around(step)) and call.function

    read = (var for eqn in span.steps for var in variables(eqn.invars) if not var.aval.shape)
    scalars = {var: value for var in read if (value := graph.constants.scalar(var)) is not None}
    return RowRegion(span, flat, sources, own, scalars, axes, flat.signature(function_of))
