"""What happens between a product and its softmax: scales, biases, masks and a soft cap, in any order."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.base.dtypes import FLOAT32
from jaxops.ir.axes import Layout
from jaxops.ir.conditions import (
    Condition,
    Conditions,
    Weights,
    all_hold,
    choice_of,
    conditions_for,
    dividing_by,
    terms_of,
    weights_of,
)
from jaxops.ir.graph import Graph, is_rounding
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.terms import Bindings, Term


@dataclasses.dataclass(frozen=True)
class Bias:
    term: Term
    factor: float = 1.0


@dataclasses.dataclass(frozen=True)
class MaskedFill:
    conditions: Conditions  # For the values that it passes on.
    fill: float


@dataclasses.dataclass(frozen=True)
class Downcast:
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Tanh:
    pass


Adjustment = Weights | Bias | MaskedFill | Downcast | Tanh
Adjustments = tuple[Adjustment, ...]


def as_penalty(stage: object) -> MaskedFill | None:
    """A bias that is 0 on some conditions, and one negative number elsewhere."""
    if not (isinstance(stage, Bias) and (found := choice_of(stage.term)) and found.conditions):
        return None
    low, high = sorted([found.on * stage.factor, found.off * stage.factor])
    conditions = found.where(found.on == 0, stage.term) if low < high == 0 else None
    return MaskedFill(conditions, low) if conditions else None


def weighing(graph: Graph, eqn: Equation, var: Var, layout: Layout) -> Weights | None:
    """What a step multiplies `var` by. Its other inputs don't depend on that."""
    name, place = eqn.primitive.name, next(i for i, each in enumerate(eqn.invars) if each is var)
    others = [Term(graph, each, layout.of_input(each)) for each in eqn.invars if each is not var]
    if name == "neg":
        return Weights(-1.0)
    if name == "mul" or (name == "div" and place == 0):
        return weights_of(others[0]) if name == "mul" else dividing_by(others[0])
    is_where = name == "select_n" and len(others) == 2 and others[0].dtype == np.bool_ and place > 0
    return (
        Weights(conditions=conditions_for(others[0], place == 2))
        if is_where and others[1].number == 0
        else None
    )


def _scattering(graph: Graph, scatter: Equation, layout: Layout) -> MaskedFill | Bias | None:
    """`x.at[..., constant indices].set(constant)`, or `.add`."""
    (x, indices, updates), numbers = scatter.invars, scatter.params["dimension_numbers"]
    starts, fill = graph.constants.array(indices), graph.number(updates)
    if starts is None or fill is None or numbers.operand_batching_dims:
        return None
    widths = iter(updates.aval.shape[place] for place in numbers.update_window_dims)
    window = [1 if place in numbers.inserted_window_dims else next(widths) for place in range(x.aval.ndim)]
    cut = [place for place, size in enumerate(x.aval.shape) if window[place] != size]
    if len(cut) != 1 or list(numbers.scatter_dims_to_operand_dims) != cut:
        return None
    counts, width = np.zeros(x.aval.shape[cut[0]], FLOAT32), window[cut[0]]
    if starts.min() < 0 or starts.max() + width > len(counts):
        return None
    np.add.at(counts, starts.reshape(-1, 1) + np.arange(width), 1)

    def term(vector: np.ndarray) -> Term:
        return Term(graph, graph.add_constant(vector), layout.with_dims([layout.dims[cut[0]]]))

    if scatter.primitive.name == "scatter-add":
        return Bias(term(counts * np.where(counts, np.float32(fill), 0)))
    return None if scatter.params["update_jaxpr"] else MaskedFill((Condition((term(counts == 0),)),), fill)


def stages_of(graph: Graph, eqn: Equation, var: Var, layout: Layout) -> Adjustments | None:
    """What a step does to `var`, likewise."""
    name, is_first = eqn.primitive.name, eqn.invars[0] is var
    if name == "tanh":
        return (Tanh(),)
    if is_rounding(eqn):
        return (Downcast(eqn.params["new_dtype"]),)
    if name in ("scatter", "scatter-add"):
        return (stage,) if is_first and (stage := graph.analysis(_scattering, eqn, layout)) else None
    if name not in ("add", "div", "mul", "neg", "select_n", "sub"):
        return None
    others = [Term(graph, each, layout.of_input(each)) for each in eqn.invars if each is not var]
    if name in ("add", "sub"):
        is_taken_away = name == "sub" and is_first
        stages: Adjustments = (Weights(-1.0),) if name == "sub" and not is_first else ()
        return stages if others[0].number == 0 else (*stages, Bias(others[0], -1.0 if is_taken_away else 1.0))
    if name != "select_n":
        return (weights,) if (weights := weighing(graph, eqn, var, layout)) else None
    if (
        len(others) != 2
        or others[0].dtype != np.bool_
        or others[1].number is None
        or not others[1].number < math.inf
    ):
        return None
    conditions = conditions_for(others[0], eqn.invars[2] is var)
    return (MaskedFill(conditions, others[1].number),) if conditions else ()


@np.errstate(over="ignore")
def _stored(value: float, dtype: np.dtype = FLOAT32) -> float:
    return float(np.asarray(value).astype(dtype))


@dataclasses.dataclass(frozen=True)
class Affine:
    """Stages without a tanh. The constant `scale` comes first, so the others are in the result's units."""

    scale: float = 1.0
    stages: tuple[Weights | Bias | MaskedFill, ...] = ()

    @classmethod
    def of(cls, formula: Iterable[Adjustment]) -> "Affine":
        found = cls()
        for stage in formula:
            assert not isinstance(stage, Tanh)
            if isinstance(stage, Downcast):
                found = found.times(1.0, stage.dtype)
            elif isinstance(stage, Weights):
                found = found.times(stage.scale)
                found = found if stage.is_constant else found.then(dataclasses.replace(stage, scale=1.0))
            else:
                found = found.then(stage)
        return found

    def then(self, stage: Weights | Bias | MaskedFill) -> "Affine":
        if self.stages and (penalty := as_penalty(stage)):
            zeroings = Weights(conditions=penalty.conditions), MaskedFill(penalty.conditions, 0.0)
            if self.stages[-1] in zeroings:  # As in s * mask - 1e10 * (1 - mask).
                return Affine(self.scale, (*self.stages[:-1], penalty))
        return Affine(self.scale, (*self.stages, stage))

    def times(self, factor: float, dtype: np.dtype = FLOAT32) -> "Affine":
        def scaled(stage: Weights | Bias | MaskedFill) -> Weights | Bias | MaskedFill:
            if isinstance(stage, MaskedFill):
                return MaskedFill(stage.conditions, _stored(stage.fill * factor, dtype))
            return Bias(stage.term, stage.factor * factor) if isinstance(stage, Bias) else stage

        return Affine(self.scale * factor, tuple(map(scaled, self.stages)))

    @property
    def weights(self) -> Weights:
        """What multiplies the product, besides the scale."""
        return functools.reduce(
            operator.mul, (each for each in self.stages if isinstance(each, Weights)), Weights()
        )

    @property
    def masks(self) -> list[MaskedFill]:
        return [stage for stage in self.stages if isinstance(stage, MaskedFill)]

    @property
    def conditions(self) -> Conditions:
        return tuple(dict.fromkeys(each for mask in self.masks for each in mask.conditions))

    def _offset_stages(self, fill: float) -> list[Weights | Bias | MaskedFill]:
        """From the first that makes the offset differ from 0."""
        changes = (
            isinstance(each, Bias) or (isinstance(each, MaskedFill) and each.fill != fill)
            for each in self.stages
        )
        return list(
            self.stages[next((place for place, each in enumerate(changes) if each), len(self.stages)) :]
        )

    def offset_terms(self, fill: float = 0.0) -> list[Term]:
        def terms(stage: Weights | Bias | MaskedFill) -> list[Term]:
            if isinstance(stage, MaskedFill):
                return terms_of(stage.conditions)
            return [stage.term] if isinstance(stage, Bias) else stage.terms

        return [term for stage in self._offset_stages(fill) for term in terms(stage)]

    def offset(self, known: Bindings, target: Layout, fill: float = 0.0) -> Array | None:
        """The result is `where(conditions, scale * weights * product, fill) + offset`. None stands for 0.

        The fill must be 0 if weights follow a mask.
        """
        total = None
        for stage in self._offset_stages(fill):
            if isinstance(stage, Bias):
                bias = stage.term.evaluated(known, target)
                bias = bias if stage.factor == 1 else bias.astype(FLOAT32) * stage.factor
                total = bias if total is None else total.astype(FLOAT32) + bias.astype(FLOAT32)
            elif isinstance(stage, MaskedFill):
                rest = np.float32(0 if stage.fill == fill else _stored(stage.fill - fill))
                passed = np.float32(0) if total is None else total.astype(FLOAT32)
                total = jnp.where(all_hold(stage.conditions, known, target), passed, rest)
            else:
                assert total is not None
                total = stage.applied(total, known, target)
        return total


def around_tanh(formula: Adjustments) -> list[Affine]:
    """One part for each side of each tanh."""
    ends = [-1, *(place for place, stage in enumerate(formula) if isinstance(stage, Tanh)), len(formula)]
    return [Affine.of(formula[start + 1 : end]) for start, end in itertools.pairwise(ends)]
