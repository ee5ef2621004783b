"""Finds the steps that lead from a product through a softmax to another product, and reads what they do."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.constants import number
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.patterns.attention.axes import VIEWS, Axis, Placed, ScoreLayout, after, before, input_of
from jaxops.fusion.patterns.attention.conditions import Condition, is_boolean
from jaxops.fusion.patterns.attention.softmax import row_reduction
from jaxops.ir.jaxprs import Equation, Var

_LONGEST_PATH, _MOST_VISITS = 32, 96


class NotAttentionError(Exception):
    """The steps look like attention, but this one means something else."""

    def __init__(self, at: Equation, why: str) -> None:
        super().__init__(why)
        self.at = at


def has_exponentials(graph: Graph) -> bool:
    return any(eqn.primitive.name == "exp" for eqn in graph.equations)


def path_from(graph: Graph, product: Equation) -> list[Equation] | None:
    """The steps that keep the product's size, through an exp and a division, and then another product."""
    size = product.outvars[0].aval.size
    visited: set[Equation] = set()

    def paths(var: Var, path: list[Equation], needs: tuple[str, ...]) -> Iterator[list[Equation]]:
        for user in graph.users(var) if len(path) < _LONGEST_PATH else ():
            if user in visited or len(visited) > _MOST_VISITS:
                continue
            visited.add(user)
            if user.primitive.name == "dot_general":
                yield from [] if needs else [[*path, user]]
            elif len(user.outvars) == 1 and getattr(user.outvars[0].aval, "size", None) == size:
                yield from paths(user.outvars[0], [*path, user], needs[(user.primitive.name,) == needs[:1] :])

    return next(paths(product.outvars[0], [], ("exp", "div")), None)


@dataclasses.dataclass
class Reading:
    """weights = softmax(where(conditions, cap(scale * product) + biases, fill)) * keep_scale, where kept."""

    current: Placed
    steps: list[Equation]
    scale: float = 1.0
    cap: float | None = None
    biases: list[tuple[Placed, float]] = dataclasses.field(default_factory=list)  # With their factors.
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    fill: float | None = None
    keys: tuple[Axis, ...] = ()
    kept: list[Condition] = dataclasses.field(default_factory=list)
    keep_scale: float = 1.0

    @property
    def rounds(self) -> bool:
        return any(step.outvars[0].aval.dtype != FLOAT32 for step in self.steps)


class ScoresReader:
    def __init__(self, graph: Graph, product: Equation, layout: ScoreLayout) -> None:
        self._graph, self._reading = graph, Reading(Placed(product.outvars[0], layout), [product])
        self._views = [self._reading.current]  # Of the current array.

    def read(self, path: list[Equation]) -> Reading:
        """All but the last of the path. Raises UnlikeError."""
        reading, names = self._reading, [step.primitive.name for step in path]
        exp = names.index("exp")
        quotient = names.index("div", exp)
        if names[exp - 1] != "sub" or any(name not in VIEWS for name in names[exp + 1 : quotient]):
            raise NotAttentionError(path[exp], "the softmax is not exp(scores - their maximum) over its sum")
        for step in path[: exp - 1]:
            self._take(step, self._before_softmax)
        reading.keys = self._normalise(path[exp - 1], "reduce_max")
        self._pass(path[exp], reading.current.layout)
        for step in path[exp + 1 : quotient]:
            self._take(step, self._after_softmax)
        if set(self._normalise(path[quotient], "reduce_sum")) != set(reading.keys):
            raise NotAttentionError(path[quotient], "the softmax's maximum and sum are over different axes")
        for step in path[quotient + 1 : -1]:
            self._take(step, self._after_softmax)
        return reading

    def _pass(self, step: Equation, layout: ScoreLayout) -> None:
        self._reading.current = Placed(step.outvars[0], layout)
        self._reading.steps.append(step)
        self._views = [*self._views * (step.primitive.name in VIEWS), self._reading.current]

    def _take(self, step: Equation, read: Callable[[Equation, list[Placed]], bool]) -> None:
        reading, name = self._reading, step.primitive.name
        (var, layout), out = reading.current, step.outvars[0]
        if name in VIEWS:
            if (moved := after(step, layout)) is None:
                raise NotAttentionError(step, f"{name} splits an axis of the scores")
            layout = moved
        elif not fits_our_ops(out):
            raise NotAttentionError(step, f"fusion takes no {out.aval.str_short()}")
        elif out.aval.shape != var.aval.shape:
            raise NotAttentionError(step, f"{name} changes the shape of the scores")
        elif name == "convert_element_type":
            if reading.fill is not None and not reading.keys:
                reading.fill = _stored(reading.fill, out)
        elif sum(each is var for each in step.invars) > 1 or not read(
            step, [input_of(each, layout) for each in step.invars if each is not var]
        ):
            what = "weights" if reading.keys else "scores"
            raise NotAttentionError(
                step, f"{name} changes the {what} in a way that attention has no argument for"
            )
        self._pass(step, layout)

    def _factor(self, step: Equation, others: list[Placed]) -> float | None:
        """The constant that the step multiplies by."""
        name, is_first = step.primitive.name, step.invars[0] is self._reading.current.var
        value = number(self._graph, others[0].var) if name == "mul" or (name == "div" and is_first) else None
        if not value or not math.isfinite(value):
            return None
        return value if name == "mul" else 1 / value

    def _choice(self, step: Equation, others: list[Placed]) -> tuple[Condition, float] | None:
        """Where a `where` passes the array on, and the constant that it puts elsewhere."""
        if step.primitive.name != "select_n" or len(others) != 2 or others[0].var.aval.dtype != np.bool_:
            return None
        fill = number(self._graph, others[1].var)
        if fill is None or not fill < math.inf:
            raise NotAttentionError(
                step, "what it puts where the mask is false is not a finite constant or -inf"
            )
        return Condition(others[0], step.invars[2] is self._reading.current.var), fill

    def _before_softmax(self, step: Equation, others: list[Placed]) -> bool:
        reading, name = self._reading, step.primitive.name
        is_bare = not (reading.biases or reading.conditions or reading.cap)
        if (factor := self._factor(step, others)) and (factor > 0 or is_bare):
            reading.scale *= factor
            reading.cap = reading.cap and reading.cap * factor
            reading.biases = [(bias, own * factor) for bias, own in reading.biases]
            reading.fill = reading.fill and _stored(reading.fill * factor, step.outvars[0])
        elif name == "tanh" and is_bare:
            reading.cap = 1.0
        elif name == "add" or (name == "sub" and step.invars[0] is reading.current.var):
            if reading.fill not in (None, -math.inf):
                raise NotAttentionError(step, "a bias is added after a mask whose fill is finite")
            reading.biases.append((others[0], 1.0 if name == "add" else -1.0))
        elif choice := self._choice(step, others):
            if reading.fill not in (None, choice[1]):
                raise NotAttentionError(
                    step, f"one mask fills with {reading.fill:g}, and another with {choice[1]:g}"
                )
            reading.conditions.append(choice[0])
            reading.fill = choice[1]
        else:
            return False
        return True

    def _after_softmax(self, step: Equation, others: list[Placed]) -> bool:
        reading = self._reading
        if (factor := self._factor(step, others)) and factor > 0:
            reading.keep_scale *= factor
        elif (choice := self._choice(step, others)) and choice[1] == 0:
            reading.kept.append(choice[0])
        elif step.primitive.name == "mul" and (scaled := self._scaled_mask(others[0])):
            reading.kept.append(Condition(scaled[0]))
            reading.keep_scale *= scaled[1]
        else:
            return False
        return True

    def _scaled_mask(self, placed: Placed) -> tuple[Placed, float] | None:
        graph = self._graph
        if is_boolean(graph, placed.var):
            return placed, 1.0
        if (eqn := graph.maker(placed.var, "mul", "div", *VIEWS)) is None:
            return None
        if eqn.primitive.name in VIEWS:
            return (source := before(eqn, placed.layout)) and self._scaled_mask(source)
        for mask, other in (eqn.invars, eqn.invars[::-1])[: 1 + (eqn.primitive.name == "mul")]:
            if is_boolean(graph, mask) and 0 < (value := number(graph, other) or 0) < math.inf:
                return input_of(mask, placed.layout), value if eqn.primitive.name == "mul" else 1 / value
        return None

    def _normalise(self, step: Equation, primitive: str) -> tuple[Axis, ...]:
        if (found := row_reduction(self._graph, step, self._views, primitive)) is None:
            what = "maximum" if primitive == "reduce_max" else "sum"
            raise NotAttentionError(step, f"{step.primitive.name} doesn't take each row's own {what}")
        self._reading.steps += found[1]
        self._pass(step, self._reading.current.layout)
        return found[0]


@np.errstate(over="ignore")
def _stored(value: float, var: Var) -> float:
    return float(np.asarray(value).astype(var.aval.dtype))
