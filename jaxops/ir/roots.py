"""Finds where a program divides an array by the root of a sum, as every norm does."""

import dataclasses

from jaxops.ir.axes import MOVES
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, element_count, variables

ROOTS = ("pow", "rsqrt", "sqrt")
_FARTHEST = 24
_AROUND_A_STATISTIC = (
    *(*MOVES, "add", "convert_element_type", "div", "gather", "integer_pow", "max", "mul", "neg", "pow"),
    *("psum", "psum_invariant", "select_n", "square", "stop_gradient", "sub"),
)


def exponent_of(graph: Graph, eqn: Equation) -> float | None:
    """If the step raises its first input to a constant power."""
    name = eqn.primitive.name
    if name in ("integer_pow", "pow"):
        return eqn.params["y"] if name == "integer_pow" else graph.number(eqn.invars[1])
    return {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}.get(name)


def numerator_under(graph: Graph, root: Equation) -> float | None:
    """If it is the root of a positive constant over an array."""
    if (under := graph.maker(root.invars[0])) is None:
        return None
    if under.primitive.name == "div":
        return number if (number := graph.number(under.invars[0])) and number > 0 else None
    return 1.0 if exponent_of(graph, under) == -1 else None


def sums_behind(graph: Graph, var: Var) -> list[Equation]:
    """Those that a few steps of arithmetic lead back to. Other roots, such as Adam's, have none."""
    queue, sums = [var], []
    for each in (queue[index] for index in range(_FARTHEST) if index < len(queue)):
        if eqn := graph.maker(each, "reduce_sum", *_AROUND_A_STATISTIC):
            if eqn.primitive.name == "reduce_sum":
                sums.append(eqn)
            else:
                queue += [
                    source
                    for source in variables(eqn.invars)
                    if source not in queue and source not in graph.constants
                ]
    return sums


@dataclasses.dataclass(frozen=True)
class Root:
    sums: list[Equation]
    division: Equation  # Where it meets the array.


def root_at(graph: Graph, eqn: Equation) -> Root | None:
    if eqn.primitive.name not in ROOTS or (power := exponent_of(graph, eqn)) not in (0.5, -0.5):
        return None
    if not (sums := sums_behind(graph, eqn.invars[0])):
        return None
    size = min(element_count(total.invars[0]) for total in sums)
    queue = [(eqn.outvars[0], (power == -0.5) != bool(numerator_under(graph, eqn)))]
    for var, divides in (queue[index] for index in range(_FARTHEST) if index < len(queue)):
        for user in graph.users(var, *_AROUND_A_STATISTIC):
            name = user.primitive.name
            inverts = (name == "div" and user.invars[1] is var) or exponent_of(graph, user) == -1
            others = [
                each for each in variables(user.invars) if each is not var and each not in graph.constants
            ]
            is_large = any(element_count(each) >= size for each in others)
            if name in ("div", "mul") and is_large and divides != inverts and (name == "mul" or inverts):
                return Root(sums, user)
            if not is_large:
                queue.append((user.outvars[0], divides != inverts))
    return None
