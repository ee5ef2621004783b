"""Says what each step after a product means, in terms of z: the array that its softmax is of.

A value is a sum of z and of statistics of its rows, or the exponential of such a sum. So the softmax is
exp(z - lse), however it was reached.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from jax.extend.core import Literal

from jaxops.ir.axes import MOVES, Axes, Layout, across, after, covered, joined
from jaxops.ir.conditions import Condition, Conditions, Weights
from jaxops.ir.graph import Graph, UnlikeError, fits_our_ops, is_float_cast, is_rounding, why_unfit
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.roots import exponent_of
from jaxops.ir.softmax.formula import (
    Adjustment,
    Adjustments,
    Affine,
    Bias,
    Downcast,
    MaskedFill,
    around_tanh,
    stages_of,
    weighing,
)
from jaxops.ir.terms import Term

# max(z) has a derivative that no kernel gives, so it must cancel. The stopped ones have none.
Z, STOPPED_Z, LARGEST, STOPPED_LARGEST, LSE = "z", "stopped z", "largest", "stopped largest", "lse"
_JOINS = ("add", "div", "mul", "select_n", "sub")


def _snapped(value: float) -> float:
    """A factor and its reciprocal must cancel."""
    return math.copysign(1, value) if math.isclose(abs(value), 1, rel_tol=1e-12) else value


class Combination(dict[Hashable, float]):
    """Coefficients, none of them 0. It is never changed."""

    def plus(self, other: "Combination", factor: float = 1) -> "Combination":
        totals = {key: self.get(key, 0) + factor * other.get(key, 0) for key in (*self, *other)}
        return Combination({key: _snapped(total) for key, total in totals.items() if total})

    def times(self, factor: float) -> "Combination":
        return Combination().plus(self, factor)

    def renamed(self, names: dict[str, Hashable]) -> "Combination":
        found = self
        for old, new in names.items():
            found = found.plus(Combination({old: -1, new: 1}), self.get(old, 0))
        return found

    def with_z_as(self, key: Hashable) -> "Combination":
        return self.renamed({Z: key})

    def has_only(self, *keys: Hashable) -> bool:
        return self.keys() <= set(keys)


class Form(enum.Enum):
    SUM = enum.auto()
    EXP = enum.auto()
    IS_FINITE = enum.auto()
    FINAL = enum.auto()  # Nothing more is read after it.


@dataclasses.dataclass(frozen=True)
class Quantity:
    layout: Layout
    terms: Combination
    form: Form = Form.SUM
    weights: Weights = dataclasses.field(default_factory=Weights)
    pending: Adjustments = ()  # If it comes before z, the stages that are still to come.

    @property
    def is_large(self) -> bool:
        """Whether it is more than a number for each row."""
        return Z in self.terms or STOPPED_Z in self.terms

    def is_bare(self, form: Form) -> bool:
        return self.form is form and self.weights == Weights()


Inputs = Sequence[Quantity | None]  # None for a variable that isn't made of the product.


def _passes(eqn: Equation) -> bool:
    return eqn.primitive.name == "reshard" or is_float_cast(eqn)


class Reader:
    """Reads along a path from a product to a sum of exponentials, and then everything that follows them."""

    def __init__(self, graph: Graph, path: Sequence[Equation]) -> None:
        self.graph, self.product, self.total = graph, path[0], path[-1]
        for var in (*self.product.invars, *self.product.outvars):
            self.check_type(self.product, var)
        left, right, layout = across(self.product, 0, Layout.of(self.product.invars[0]))
        assert left and right and layout
        self.factors = Term(graph, self.product.invars[0], left), Term(graph, self.product.invars[1], right)
        self.formula, conditions, self.layout = self._along(path, layout)
        # The terms that count in every sum. Where a score is -inf, a mask on its term changes nothing.
        self.summed = tuple(each for each in conditions if each not in self._hidden)
        self.keys: Axes = self.layout.along(self.total.params["axes"])  # What the softmax is over.
        self.known = {self.product.outvars[0]: Quantity(layout, Combination({Z: 1}), pending=self.formula)}
        self.dtypes = {self.product.outvars[0].aval.dtype}  # That a large value has had.
        self.strangers: list[Equation] = []  # They take a large value, and have no meaning that we know.
        self._read_all()
        if self.total.outvars[0] not in self.known:
            at = next((eqn for eqn in self.strangers if eqn in path), self.total)
            raise UnlikeError(at, f"{at.primitive.name} doesn't take each row's own maximum, or its own sum")

    @staticmethod
    def check_type(eqn: Equation, var: Var) -> None:
        if not fits_our_ops(var):
            raise UnlikeError(eqn, why_unfit(var))
        if not all(isinstance(size, int) and size for size in var.aval.shape):
            raise UnlikeError(eqn, f"the shape {list(var.aval.shape)} is empty or symbolic")

    def _along(self, path: Sequence[Equation], start: Layout) -> tuple[Adjustments, Conditions, Layout]:
        """The stages that make z, the masks on its exponentials, and the layout of what is summed."""
        graph, formula, layout = self.graph, list[Adjustment](), start
        made = {self.product.outvars[0]}
        for eqn in graph.following(made, made.__contains__):
            if eqn is self.total:
                break
            made.update(eqn.outvars)
        is_before_z, is_before_exp, sharpness, conditions = True, True, 1.0, list[Condition]()
        for earlier, eqn in itertools.pairwise(path[:-1]):
            var, name = earlier.outvars[0], eqn.primitive.name
            moved = after(eqn, layout) if name in MOVES else layout
            if not moved or moved.is_broadcast or moved.shape != eqn.outvars[0].aval.shape:
                raise UnlikeError(eqn, f"{name} changes the shape between the matmul and the softmax")
            self.check_type(eqn, eqn.outvars[0])
            layout, count = moved, sum(not isinstance(each, Literal) and each in made for each in eqn.invars)
            is_before_exp &= name != "exp"
            is_before_z &= is_before_exp and not (count > 1 and name in ("add", "sub"))
            if name in MOVES or (_passes(eqn) and not is_rounding(eqn)):
                continue
            if is_before_z:
                if count > 1 or (stages := stages_of(graph, eqn, var, layout)) is None:
                    raise UnlikeError(eqn, _why_no_stage(name))
                formula += stages
            elif count == 1 and (weights := weighing(graph, eqn, var, layout)):
                sharpness *= weights.scale if is_before_exp else 1
                conditions += () if is_before_exp else weights.conditions
        # As in exp((s - max) / t). Before the shift, a factor over 1 might take a fill or a bias to -inf.
        may_overflow = sharpness > 1 and any(isinstance(each, Bias | MaskedFill) for each in formula)
        if sharpness > 0 and sharpness != 1 and not may_overflow:
            formula.append(Weights(sharpness))
        return tuple(formula), tuple(dict.fromkeys(conditions)), layout

    def _read_all(self) -> None:
        for eqn in self.graph.following(list(self.known), self.known.__contains__):
            inputs = [None if isinstance(var, Literal) else self.known.get(var) for var in eqn.invars]
            if any(each and each.form is Form.FINAL for each in inputs):
                continue
            is_large = any(each and each.is_large for each in inputs)
            value = self.read(eqn, inputs) if is_large or not self.graph.why_kept(eqn) else None
            if value and not (value.is_large and value.layout.is_broadcast):
                self.known[eqn.outvars[0]] = value
            elif is_large:
                self.strangers.append(eqn)

    def steps_to(self, *ends: Var) -> list[Equation]:
        return self.graph.leading_to(ends, self.known.__contains__)

    def is_over_keys(self, eqn: Equation, value: Quantity) -> bool:
        return covered(value.layout.along(eqn.params["axes"])) == covered(self.keys)

    def as_z(self, value: Quantity | None) -> Quantity | None:
        """In terms of z, if at most constant factors lie between."""
        if not value or not value.pending:
            return value
        rest, *others = around_tanh(value.pending)
        return None if others or rest.stages else Quantity(value.layout, Combination({Z: 1 / rest.scale}))

    def read(self, eqn: Equation, inputs: Inputs) -> Quantity | None:
        name, values = eqn.primitive.name, list(filter(None, inputs))
        if name in MOVES:
            layout = after(eqn, values[0].layout)
            return layout and replace(values[0], layout=layout)
        layout = (
            joined([each.layout for each in values], eqn.outvars[0].aval.shape)
            if name in _JOINS
            else values[0].layout
        )
        if layout is None or len(eqn.outvars) != 1:
            return None
        var = next(var for var, each in zip(eqn.invars, inputs, strict=True) if each)
        if len(values) == 1 and (pending := values[0].pending):
            stages = stages_of(self.graph, eqn, var, layout)
            if stages is not None and stages == pending[: len(stages)]:
                self.dtypes.update(stage.dtype for stage in stages if isinstance(stage, Downcast))
                return replace(values[0], layout=layout, pending=pending[len(stages) :])
        if _passes(eqn):
            self.dtypes.update([eqn.outvars[0].aval.dtype] if values[0].is_large else [])
            return values[0] if not is_rounding(eqn) or eqn.params["new_dtype"] in self.dtypes else None
        operands: list[Quantity] = [replace(each, layout=layout) for each in map(self.as_z, values) if each]
        if len(operands) < len(values):
            return None
        if len(operands) > 1:
            return self._of_two(eqn, *operands) if len(operands) == 2 else None
        if name in (*_JOINS, "neg"):
            return self._weighted(eqn, var, operands[0])
        return self._of_one(eqn, operands[0])

    def _weighted(self, eqn: Equation, var: Var, value: Quantity) -> Quantity | None:
        weights = weighing(self.graph, eqn, var, value.layout) if value.form is not Form.IS_FINITE else None
        if eqn.primitive.name == "div" and not weights and (numerator := self.graph.number(eqn.invars[0])):
            return self._of_two(
                eqn, Quantity(value.layout, Combination(), Form.EXP, Weights(numerator)), value
            )
        if value.is_bare(Form.SUM) and value.terms.get(Z, 0) > 0 and not weights:
            stages = stages_of(self.graph, eqn, var, value.layout) or ()
            is_hidden = [
                isinstance(each, MaskedFill)
                and each.fill == -math.inf
                and set(each.conditions) <= self._hidden
                for each in stages
            ]
            return value if is_hidden == [True] else None  # As in log_softmax(where=).
        if not weights or not (weights.is_constant or value.is_large):
            return None
        if value.form is Form.EXP:
            return replace(value, weights=value.weights * weights)
        return replace(
            value, terms=value.terms.times(weights.scale), weights=value.weights * replace(weights, scale=1.0)
        )

    def _of_two(self, eqn: Equation, a: Quantity, b: Quantity) -> Quantity | None:
        name = eqn.primitive.name
        if name in ("add", "sub") and a.is_bare(Form.SUM) and b.is_bare(Form.SUM):
            return replace(a, terms=a.terms.plus(b.terms, 1 if name == "add" else -1))
        if name == "mul" and b.is_large:
            a, b = b, a
        if (
            name in ("mul", "div")
            and a.form is b.form is Form.EXP
            and b.weights.is_constant
            and not b.is_large
        ):
            power = 1 if name == "mul" else -1
            return replace(
                a, terms=a.terms.plus(b.terms, power), weights=a.weights * Weights(b.weights.scale**power)
            )
        # How logsumexp keeps an infinite maximum out of its shift.
        is_guard = name == "select_n" and a.form is Form.IS_FINITE and self.graph.number(eqn.invars[1]) == 0
        return b if is_guard and b.is_bare(Form.SUM) and a.terms == b.terms else None

    def _of_one(self, eqn: Equation, value: Quantity) -> Quantity | None:
        name, terms, layout = eqn.primitive.name, value.terms, value.layout
        if value.form is Form.EXP:
            return self._of_exponential(eqn, value)
        if not value.is_bare(Form.SUM):
            return None
        if name == "exp" and terms.get(Z, 1) == 1 and terms.has_only(Z, LARGEST, STOPPED_LARGEST, LSE):
            return replace(value, form=Form.EXP)
        if not terms.has_only(Z, STOPPED_Z, LARGEST, STOPPED_LARGEST):
            return None
        if name == "reduce_max" and self.is_over_keys(eqn, value):
            rises = [terms[key] > 0 for key in (Z, STOPPED_Z) if key in terms] == [True]
            largest = terms.renamed({Z: LARGEST, STOPPED_Z: STOPPED_LARGEST})
            return Quantity(layout.without(eqn.params["axes"]), largest) if rises else None
        if name == "stop_gradient":
            return Quantity(layout, terms.renamed({Z: STOPPED_Z, LARGEST: STOPPED_LARGEST}))
        return replace(value, form=Form.IS_FINITE) if name == "is_finite" and not value.is_large else None

    def _of_exponential(self, eqn: Equation, value: Quantity) -> Quantity | None:
        name, weights = eqn.primitive.name, value.weights
        if name == "reduce_sum" and value.is_large and self.is_over_keys(eqn, value):
            is_masked = weights == Weights(weights.scale, weights.conditions)
            if not is_masked or set(weights.conditions) - self._hidden != set(self.summed):
                return None
            rows = value.layout.without(eqn.params["axes"])
            return Quantity(rows, value.terms.with_z_as(LSE), Form.EXP, Weights(weights.scale))
        if not value.is_bare(Form.EXP):
            return None
        if exponent_of(self.graph, eqn) == -1 and not value.is_large:
            return replace(value, terms=value.terms.times(-1))
        return {"abs": value, "log": replace(value, form=Form.SUM)}.get(name)

    @functools.cached_property
    def _hidden(self) -> set[object]:
        last: Affine = around_tanh(self.formula)[-1]
        is_plain = last.weights.is_constant and all(mask.fill == -math.inf for mask in last.masks)
        return set(last.conditions) if is_plain else set()


def _why_no_stage(name: str) -> str:
    if name == "select_n":
        return "a mask's fill is not a constant below infinity: use a number"
    return f"{name} lies between the matmul and the softmax, where only scales, biases, masks and a tanh may"
