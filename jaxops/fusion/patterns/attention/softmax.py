"""Checks that the maximum and the sum of a softmax are each row's own."""

import math
from collections.abc import Sequence

from jaxops.fusion.constants import number
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.patterns.attention.axes import VIEWS, Axis, Placed, axes_of, before, input_of
from jaxops.ir.jaxprs import Equation

_LONGEST = 10


def _one_step_back(graph: Graph, eqn: Equation, placed: Placed) -> Placed | None:
    if eqn.primitive.name in VIEWS:
        return before(eqn, placed.layout)
    inputs = [
        each for each in eqn.invars if number(graph, each) != -math.inf
    ]  # JAX's maximum starts from -inf.
    return input_of(inputs[0], placed.layout) if len(inputs) == 1 else None


def row_reduction(
    graph: Graph, step: Equation, views: Sequence[Placed], primitive: str
) -> tuple[tuple[Axis, ...], list[Equation]] | None:
    """If the step takes the last of an array's `views`, and a reduction of any of them that is spread back.

    It gives the axes of the reduction, and the steps from it.
    """
    passed = (*VIEWS, "convert_element_type", *("max", "stop_gradient") * (primitive == "reduce_max"))
    side: Placed | None = input_of(step.invars[1], views[-1].layout)
    steps: list[Equation] = []
    while side and len(steps) < _LONGEST and (eqn := graph.maker(side.var, *passed)):
        steps.insert(0, eqn)
        side = _one_step_back(graph, eqn, side)
    if step.invars[0] is not views[-1].var or not side or not (reduction := graph.maker(side.var, primitive)):
        return None
    steps.insert(0, reduction)
    layouts, (source,) = {id(var): layout for var, layout in views}, reduction.invars
    if id(source) not in layouts and (widening := graph.maker(source, "convert_element_type")):
        steps.insert(0, widening)
        (source,) = widening.invars
    if id(source) not in layouts or not fits_our_ops(*(each.outvars[0] for each in steps)):
        return None
    layout, reduced = layouts[id(source)], reduction.params["axes"]
    if side.layout != tuple(merged for dimension, merged in enumerate(layout) if dimension not in reduced):
        return None
    return axes_of(layout[dimension] for dimension in reduced), steps
