"""The steps from a product to its statistics, if nothing else needs the logits."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jax.extend.core import Literal

from jaxops.fusion.graph import Graph
from jaxops.fusion.pattern import Miss
from jaxops.fusion.patterns.cross_entropy.labels import Labels, OutOfRange
from jaxops.fusion.patterns.cross_entropy.layout import TokenLayout
from jaxops.fusion.patterns.cross_entropy.steps import LogitsReader
from jaxops.fusion.patterns.cross_entropy.values import (
    Argmax,
    Derived,
    Exponentials,
    Logits,
    LogitTransform,
    PerToken,
)
from jaxops.fusion.patterns.linear.dense import Dense
from jaxops.ir.jaxprs import Equation, Var, variables

# These keep the work for each loss bounded. JAX's log_softmax has a dozen steps.
_MOST_STEPS, _FARTHEST_LOG = 512, 48
BEFORE_SOFTMAX = "lies between the layer and the softmax"
_PICKS = ("gather", "mul", "select_n", "dot_general")


def positions(graph: Graph) -> dict[Equation, int]:
    return {eqn: position for position, eqn in enumerate(graph.equations)}


def following(graph: Graph, starts: Iterable[Var], goes_on: Callable[[Var], bool]) -> Iterator[Equation]:
    """In the program's order, the users of `starts`, and of any result that `goes_on` accepts by then."""
    order = graph.analysis(positions)
    waiting = sorted({order[eqn] for var in starts for eqn in graph.users(var)})
    seen = set(waiting)
    for _ in range(_MOST_STEPS):
        if not waiting:
            return
        yield (eqn := graph.equations[heapq.heappop(waiting)])
        for position in {
            order[user] for var in eqn.outvars if goes_on(var) for user in graph.users(var)
        } - seen:
            heapq.heappush(waiting, position)
            seen.add(position)


def _size(var: Var) -> int:
    """A symbolic axis counts as 2."""
    return math.prod(size if isinstance(size, int) else 2 for size in getattr(var.aval, "shape", ()))


def products_under_softmax(graph: Graph) -> set[Equation]:
    """Those that reach a logarithm through an exponential and then a sum. Only they are worth following."""
    found = set()
    for log in (eqn for eqn in graph.equations if eqn.primitive.name == "log"):
        queue: list[tuple[Equation, tuple[str, ...]]] = [(log, ("reduce_sum", "exp"))]
        for eqn, ahead in (queue[index] for index in range(_FARTHEST_LOG) if index < len(queue)):
            if eqn.primitive.name == "dot_general":
                found.update([] if ahead else [eqn])
                continue
            ahead = ahead[1:] if ahead[:1] == (eqn.primitive.name,) else ahead
            size = max(map(_size, eqn.invars), default=0)
            makers = (graph.maker(var) for var in variables(eqn.invars) if _size(var) == size)
            queue += [(maker, ahead) for maker in makers if maker and (maker, ahead) not in queue]
    return found


@dataclasses.dataclass(frozen=True)
class Region:
    dense: Dense
    steps: list[Equation]  # The product first.
    exits: dict[Var, PerToken | Argmax]  # What the rest of the program takes.
    head: LogitTransform
    labels: Labels
    place: TokenLayout  # The tokens of every exit, in this order.
    dtypes: set[np.dtype]  # That the logits have had.
    rounds_logits: bool


def _why_no_exit(var: Var, value: Derived, reader: LogitsReader) -> str | None:
    assert reader.picked_from and reader.head and reader.labels
    if isinstance(value, Logits):
        return "the logits"
    if not isinstance(value, PerToken | Argmax):
        return "the exponentials of the logits" if isinstance(value, Exponentials) else "the largest logit"
    if isinstance(value, Argmax):
        is_alike = value.head == reader.head or (
            value.head.bias is reader.head.bias and value.head.cap is reader.head.cap is None
        )
        if not is_alike:
            return "the argmax of other logits"
    elif value.if_in_range.largest or (value.terms.largest and reader.labels.out_of_range is OutOfRange.ZERO):
        return "the largest logit"
    is_whole = (isinstance(value, PerToken) and value.total) or value.place.ids.size == var.aval.size
    return None if is_whole and value.place.lists(reader.picked_from) else "the results of other tokens"


def _miss(graph: Graph, var: Var, what: str, users: list[Equation], reader: LogitsReader) -> Miss:
    if not users:
        return Miss(graph.maker(var), f"the function also returns {what}")
    name = users[0].primitive.name
    if what == "the logits" and name in _PICKS and not reader.labels:
        return Miss(
            users[0], f"{name} doesn't pick one integer label for each token, by a gather or a one-hot"
        )
    return Miss(users[0], f"{name} also needs {what}")


def region_of(graph: Graph, dense: Dense) -> Region | Miss | None:
    """For a layer with one axis of features. None if it doesn't look like a cross-entropy at all."""
    logits, layout = dense.product.outvars[0], dense.layout
    if not all(isinstance(size, int) for size in logits.aval.shape):
        return Miss(dense.product, "its logits have a symbolic size")
    if layout.features[0] < 2 or not logits.aval.size:
        return None
    start = TokenLayout.of(layout.rows).reshaped((*layout.rows, 1), len(layout.rows)).transposed(layout.order)
    known: dict[Var, Derived] = {logits: Logits(start)}
    reader, steps, strangers = LogitsReader(graph, {logits.aval.dtype}), [dense.product], []
    for eqn in following(graph, [logits], known.__contains__):
        inputs = [None if isinstance(var, Literal) else known.get(var) for var in eqn.invars]
        takes_logits = any(each and each.place.axis is not None for each in inputs)
        if (takes_logits or not graph.why_kept(eqn)) and (value := reader.read(eqn, inputs)):
            known[eqn.outvars[0]] = value
            steps.append(eqn)
        elif takes_logits:
            strangers.append(eqn)

    if not reader.has_lse:
        if not strangers or reader.head:
            return None
        return Miss(strangers[0], f"{strangers[0].primitive.name} {BEFORE_SOFTMAX}")
    if not (reader.labels and reader.picked_from and reader.head):
        pick = next((eqn for eqn in strangers if eqn.primitive.name in _PICKS), None)
        return pick and _miss(graph, logits, "the logits", [pick], reader)

    exits, kept, misses = {}, set(steps), []
    for eqn in reversed(steps):
        var = eqn.outvars[0]
        users, value = [user for user in graph.users(var) if user not in kept], known[var]
        if not users and var not in graph.outputs:
            continue
        if (what := _why_no_exit(var, value, reader)) is None:
            assert isinstance(value, PerToken | Argmax)
            exits[var] = value
            continue
        misses.append(_miss(graph, var, what, users, reader))
        sources = [known[each] for each in variables(eqn.invars) if each in known]
        if not sources or any(source.place.axis is not None for source in sources):
            return misses[-1 if isinstance(value, Logits) else 0]
        kept.remove(eqn)  # It can run on what it takes.
    steps = [eqn for eqn in steps if eqn in kept]
    return Region(
        dense,
        steps,
        exits,
        reader.head,
        reader.labels,
        reader.picked_from,
        reader.dtypes,
        reader.rounds_logits,
    )
