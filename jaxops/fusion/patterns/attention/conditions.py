"""Takes a mask apart, into the booleans whose conjunction it is."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops.fusion.constants import number
from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.attention.axes import VIEWS, Placed, before, input_of
from jaxops.ir.jaxprs import Var

_DEEPEST = 24
_MOST_PARTS = 16


class Condition(NamedTuple):
    """It holds where an array of zeros and ones has this truth."""

    placed: Placed
    truth: bool = True


def is_boolean(graph: Graph, var: Var) -> bool:
    """Whether it is booleans, only moved and cast."""
    for _ in range(_DEEPEST):
        if var.aval.dtype == np.bool_:
            return True
        if (eqn := graph.maker(var, "convert_element_type", *VIEWS)) is None:
            break
        var = eqn.invars[0]
    return False


def _parts(graph: Graph, condition: Condition) -> list[Condition]:
    """One step back, or nothing."""
    (var, layout), truth = condition
    if (eqn := graph.maker(var)) is None:
        return []
    name, inputs = eqn.primitive.name, eqn.invars
    if name in VIEWS:
        return [Condition(source, truth)] if (source := before(eqn, layout)) else []
    if (
        name in ("eq", "ne", "gt")
        and (level := number(graph, inputs[1])) in (0, 1)
        and (name != "gt" or level == 0)
    ):
        inputs, truth = inputs[:1], truth == ((name == "eq") == (level == 1))
    elif name == "not":
        truth = not truth
    elif name not in ("convert_element_type", "and" if truth else "or"):
        return []
    if not all(is_boolean(graph, each) for each in inputs):
        return []
    return [Condition(input_of(each, layout), truth) for each in inputs]


def conjuncts(graph: Graph, condition: Condition) -> Iterator[Condition]:
    """Each comes before its broadcasts."""
    pending, done = [(condition, _DEEPEST)], 0
    while pending:
        current, depth = pending.pop()
        if depth and done + len(pending) < _MOST_PARTS and (parts := _parts(graph, current)):
            pending += [(part, depth - 1) for part in parts]
        else:
            done += 1
            yield current
