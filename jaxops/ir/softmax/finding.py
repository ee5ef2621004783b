"""Where a program sums exponentials to normalise them, what for, and which products they come from."""

import dataclasses
import enum
from collections.abc import Callable, Iterator

import numpy as np

from jaxops.ir.axes import MOVES
from jaxops.ir.calls import call_kind
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, element_count, variables

_FARTHEST = 64
_BEFORE_THE_SUM = (*MOVES, "convert_element_type", "mul", "reshard", "select_n", "sharding_constraint")
_AFTER_THE_SUM = (*_BEFORE_THE_SUM, "abs", "add", "max", "psum", "psum_invariant", "rev", "stop_gradient")
_PICKS = ("gather", "sort", "top_k")


class Purpose(enum.Enum):
    ATTENTION = enum.auto()
    LOSS = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Softmax:
    # Each leads from a product to the sum. The scores' bias may come from a product too.
    paths: list[list[Equation]]
    exp: Equation
    purpose: Purpose
    call: tuple[Equation, Var] | None  # If its input comes out of one, with that result.


def _paths_back(graph: Graph, end: Equation, passes: Callable[[Equation], bool]) -> Iterator[list[Equation]]:
    """Through each step's largest inputs, shortest first."""
    paths, seen = [[end]], {end}
    for path in (paths[index] for index in range(_FARTHEST) if index < len(paths)):
        yield path
        if path[0] is end or passes(path[0]):
            inputs = [
                var for var in variables(path[0].invars) if getattr(var.aval, "dtype", None) != np.bool_
            ]
            size = max(map(element_count, inputs), default=0)
            for maker in (graph.maker(var) for var in inputs if element_count(var) == size):
                if maker and maker not in seen:
                    seen.add(maker)
                    paths.append([maker, *path])


def _reached(graph: Graph, start: Var, passes: Callable[[Equation], bool]) -> Iterator[tuple[Equation, Var]]:
    """Each later step, with the input by which it was reached."""
    queue = [start]
    for var in (queue[index] for index in range(_FARTHEST) if index < len(queue)):
        for user in graph.users(var):
            yield user, var
            queue += [out for out in user.outvars if out not in queue and passes(user)]


def _named(*names: str) -> Callable[[Equation], bool]:
    return lambda eqn: eqn.primitive.name in names


def _divides(eqn: Equation, var: Var) -> bool:
    name = eqn.primitive.name
    return (name == "div" and eqn.invars[1] is var) or name == "pow" or eqn.params.get("y") == -1


def _purpose(graph: Graph, exp: Equation, logs: list[Equation], paths: list[list[Equation]]) -> Purpose:
    size = element_count(exp.outvars[0])

    def keeps_weights(eqn: Equation) -> bool:
        is_large = size <= 2 * element_count(eqn.outvars[0]) <= 2 * size
        return is_large and eqn.primitive.name not in ("dot_general", "log", *_PICKS)

    is_linear = _named(*_AFTER_THE_SUM, "div", "reduce_sum", "sub")
    after_logs = [eqn for log in logs for eqn, _ in _reached(graph, log.outvars[0], is_linear)]
    is_batched = any(path[0].params["dimension_numbers"][1][0] for path in paths)
    for each in (exp, *filter(_named("exp"), after_logs)):
        for eqn, var in _reached(graph, each.outvars[0], keeps_weights):
            if eqn.primitive.name == "dot_general":
                summed, batch = eqn.params["dimension_numbers"]
                # A router's weights have no axis of their own, as queries do.
                if is_batched or var.aval.ndim > len(summed[0]) + len(batch[0]):
                    return Purpose.ATTENTION
    of_weights = _reached(
        graph, exp.outvars[0], lambda eqn: keeps_weights(eqn) or _named("gather", *MOVES)(eqn)
    )
    is_loss = any(map(_named("sub", "neg"), after_logs)) or any(_named("log")(eqn) for eqn, _ in of_weights)
    return Purpose.LOSS if is_loss else Purpose.OTHER


def softmax_at(graph: Graph, total: Equation) -> Softmax | None:
    """If this is the sum of one."""
    if total.primitive.name != "reduce_sum":
        return None
    to_sum = next(
        (path for path in _paths_back(graph, total, _named(*_BEFORE_THE_SUM)) if _named("exp")(path[0])), None
    )
    if not to_sum:
        return None
    uses = list(_reached(graph, total.outvars[0], _named(*_AFTER_THE_SUM)))
    logs = [eqn for eqn, _ in uses if eqn.primitive.name == "log"]
    if not logs and not any(_divides(*use) for use in uses):
        return None
    exp = to_sum[0]
    found = [
        path
        for path in _paths_back(
            graph, exp, lambda eqn: eqn.primitive.name != "dot_general" and not call_kind(eqn)
        )
        if 2 * max(map(element_count, path[0].outvars)) > element_count(exp.outvars[0])
    ]
    paths = [path + to_sum[1:] for path in found if path[0].primitive.name == "dot_general"]
    calls = (
        (path[0], var)
        for path in found
        if call_kind(path[0])
        for var in path[0].outvars
        if var in variables(path[1].invars)
    )
    return Softmax(paths, exp, _purpose(graph, exp, logs, paths), next(calls, None))
