"""The meaning of each equation that takes logits, or something made of them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxops.fusion.constants import number
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.patterns.cross_entropy.labels import Labels, gathered, one_hot
from jaxops.fusion.patterns.cross_entropy.layout import MOVES, TokenLayout
from jaxops.fusion.patterns.cross_entropy.values import (
    Argmax,
    Derived,
    Exponentials,
    IsFinite,
    Logits,
    LogitTransform,
    PerToken,
    Terms,
    Total,
)
from jaxops.fusion.patterns.linear.dense import bias_in
from jaxops.ir.jaxprs import Equation, Var

Inputs = Sequence[Derived | None]  # None for a variable that isn't made of the logits.
_KEEP_VALUES = ("copy", "pvary", "reshard", "sharding_constraint")


def _broadcasts_logits(eqn: Equation, inputs: Inputs) -> bool:
    """An elementwise step repeats an input along each axis that only its other inputs have."""
    pairs = zip(eqn.invars, inputs, strict=True)
    shapes = [var.aval.shape for var, value in pairs if value and value.place.axis is not None]
    return any(shape != eqn.outvars[0].aval.shape for shape in shapes)


def _scaled(value: Derived | None, factor: float | None) -> Derived | None:
    if not factor or not math.isfinite(factor):
        return None
    if isinstance(value, PerToken):
        at_label = value.at_label and value.at_label.times(factor)
        return replace(value, terms=value.terms.times(factor), at_label=at_label)
    if not isinstance(value, Logits):
        return None
    if value.is_z and factor > 0:
        head = value.head
        head = head._replace(cap=head.cap * factor) if head.cap else head._replace(scale=head.scale * factor)
        return replace(value, head=head)
    return replace(value, on=value.on * factor, off=value.off * factor)


def _sum_of_rows(a: PerToken, b: PerToken, sign: float) -> PerToken | None:
    if a.total or b.total or not a.place.holds(b.place):
        return None
    at_label = (a.at_label or b.at_label) and (a.at_label or Terms()).plus(b.at_label or Terms(), sign)
    return PerToken(a.place, a.terms.plus(b.terms, sign), at_label)


def _shifted(logits: Logits, row: PerToken, sign: float) -> Logits | None:
    if not (logits.is_even and logits.on and row.is_plain and logits.place.holds(row.place)):
        return None
    return (
        None if logits.is_stopped else replace(logits, offset=logits.offset.plus(row.terms, sign / logits.on))
    )


def _squared(a: Derived | None, b: Derived | None) -> PerToken | None:
    if not (isinstance(a, PerToken) and isinstance(b, PerToken) and a.place.holds(b.place)):
        return None
    is_lse = all(row.is_plain and row.terms.has_only("lse") for row in (a, b))
    return PerToken(a.place, Terms(square=a.terms.lse * b.terms.lse)) if is_lse else None


@dataclasses.dataclass
class LogitsReader:
    """It notes what all the statistics must share: one form of the logits, and one set of labels."""

    graph: Graph
    dtypes: set[np.dtype]  # That the logits have had.
    head: LogitTransform | None = None
    labels: Labels | None = None
    picked_from: TokenLayout | None = None
    has_lse: bool = False
    rounds_logits: bool = False

    def read(self, eqn: Equation, inputs: Inputs) -> Derived | None:
        """None if the result has no meaning that we know."""
        name, first = eqn.primitive.name, inputs[0]
        if any(isinstance(each, Argmax) or (isinstance(each, PerToken) and each.total) for each in inputs):
            return None
        if name in ("add", "sub", "mul", "div", "max", "select_n"):
            if _broadcasts_logits(eqn, inputs):
                return None
            return (
                getattr(self, f"_{name}")(eqn, *inputs) if len(inputs) == 2 + (name == "select_n") else None
            )
        if first is None or any(inputs[1:]):
            return None
        if name in MOVES:
            place = first.place.after(self.graph, eqn)
            has_factors = isinstance(first, Logits) and first.factors
            return None if place is None or has_factors else replace(first, place=place)
        if name in _KEEP_VALUES:
            return first
        if name == "convert_element_type":
            return self._cast(eqn, first)
        if name == "neg":
            return _scaled(first, -1)
        if isinstance(first, Logits):
            return self._of_logits(eqn, first)
        if isinstance(first, Exponentials):
            return self._of_exponentials(eqn, first)
        return self._of_row(eqn, first) if isinstance(first, PerToken) and first.is_plain else None

    def _cast(self, eqn: Equation, value: Derived) -> Derived | None:
        old, new = eqn.invars[0], eqn.outvars[0]
        if not fits_our_ops(old, new):
            return None
        if new.aval.dtype.itemsize == 2 and new.aval.dtype not in self.dtypes:
            if not isinstance(value, Logits):
                return None
            self.dtypes.add(new.aval.dtype)
            self.rounds_logits = True
        return value

    def _shares_head(self, logits: Logits) -> bool:
        self.head = self.head or logits.head
        return self.head == logits.head

    def _shares_labels(self, labels: Labels, logits: Logits) -> bool:
        if self.labels is None or self.picked_from is None:
            self.labels, self.picked_from = labels, logits.place
        return self.labels.are(labels) and self.picked_from.lists(logits.place)

    def _add(self, eqn: Equation, a: Derived | None, b: Derived | None) -> Derived | None:
        if isinstance(a, PerToken) and isinstance(b, PerToken):
            return _sum_of_rows(a, b, 1)
        logits, other, term = (a, b, eqn.invars[1]) if isinstance(a, Logits) else (b, a, eqn.invars[0])
        if not isinstance(logits, Logits) or logits.place.axis is None:
            return None
        if isinstance(other, PerToken):
            return _shifted(logits, other, 1)
        if other or not logits.is_z or logits.is_stopped or logits.head != LogitTransform():
            return None
        bias = bias_in(self.graph, term, eqn.outvars[0].aval.shape, (logits.place.axis,))
        return None if bias is None else replace(logits, head=LogitTransform(bias))

    def _sub(self, eqn: Equation, a: Derived | None, b: Derived | None) -> Derived | None:
        if isinstance(a, PerToken) and isinstance(b, Logits):
            return _shifted(replace(b, on=-b.on, off=-b.off), a, 1)
        if not isinstance(b, PerToken):
            return None
        return (
            _sum_of_rows(a, b, -1)
            if isinstance(a, PerToken)
            else _shifted(a, b, -1)
            if isinstance(a, Logits)
            else None
        )

    def _weighted(self, logits: Logits, weights: Var) -> Logits | None:
        axis = logits.place.axis
        if axis is not None and (not weights.aval.shape or weights.aval.shape[axis] == 1):
            return None if logits.is_z else replace(logits, factors=(*logits.factors, weights))
        targets = one_hot(self.graph, weights)
        if targets is None or logits.on != logits.off:
            return None
        place = targets.labels.place
        if (place.axis, place.ids.shape) != (axis, logits.place.ids.shape):
            return None
        if not self._shares_labels(targets.labels, logits):
            return None
        return replace(logits, on=logits.on * targets.on, off=logits.off * targets.off)

    def _mul(self, eqn: Equation, a: Derived | None, b: Derived | None) -> Derived | None:
        if a and b:
            return _squared(a, b)
        value, other = (a, eqn.invars[1]) if a else (b, eqn.invars[0])
        if (factor := number(self.graph, other)) is not None:
            return _scaled(value, factor)
        return self._weighted(value, other) if isinstance(value, Logits) else None

    def _div(self, eqn: Equation, a: Derived | None, b: Derived | None) -> Derived | None:
        divisor = None if b else number(self.graph, eqn.invars[1])
        return _scaled(a, divisor and 1 / divisor)

    def _max(self, eqn: Equation, a: Derived | None, b: Derived | None) -> Derived | None:
        is_empty = not (a and b) and number(self.graph, eqn.invars[bool(a)]) == -math.inf
        return row if is_empty and isinstance(row := a or b, PerToken) and row.is_plain else None

    def _select_n(
        self, eqn: Equation, test: Derived | None, no: Derived | None, yes: Derived | None
    ) -> Derived | None:
        if no or number(self.graph, eqn.invars[1]) != 0:
            return None
        # How logsumexp keeps an infinite maximum out of its shift.
        if isinstance(test, IsFinite) and isinstance(yes, PerToken) and yes.is_plain:
            is_largest = test.terms == yes.terms and yes.terms.has_only("largest", "stopped")
            return yes if is_largest and test.place.holds(yes.place) else None
        is_one_hot = (
            not test and (found := one_hot(self.graph, eqn.invars[0])) and (found.on, found.off) == (1, 0)
        )
        return self._weighted(yes, eqn.invars[0]) if is_one_hot and isinstance(yes, Logits) else None

    def _of_logits(self, eqn: Equation, logits: Logits) -> Derived | None:
        name, place, offset = eqn.primitive.name, logits.place, logits.offset
        is_unweighted = logits.is_even and logits.on == 1
        is_over_words = tuple(eqn.params.get("axes", ())) == (place.axis,)
        if name == "stop_gradient":
            return replace(logits, is_stopped=True)
        if name == "argmax" and is_over_words and logits.is_even and logits.on > 0:
            return Argmax(place.reshaped(place.tokens), logits.head)
        if name == "reduce_max" and is_over_words and logits.is_z and self._shares_head(logits):
            return PerToken(
                place.reshaped(place.tokens), Terms(stopped=1) if logits.is_stopped else Terms(largest=1)
            )
        if logits.is_stopped:
            return None
        if name == "tanh" and logits.is_z and logits.head.cap is None:
            return replace(logits, head=logits.head._replace(cap=1.0))
        if name == "exp" and is_unweighted and offset in (Terms(), Terms(largest=-1), Terms(stopped=-1)):
            return Exponentials(place, offset) if self._shares_head(logits) else None
        if name == "gather":
            return self._gather(eqn, logits)
        return self._sum(eqn, logits) if name == "reduce_sum" else None

    def _gather(self, eqn: Equation, logits: Logits) -> PerToken | None:
        labels = gathered(self.graph, eqn, logits.place) if logits.is_even else None
        if not (labels and self._shares_head(logits) and self._shares_labels(labels, logits)):
            return None
        picked = logits.offset.plus(Terms(picked=1)).times(logits.on)
        return PerToken(logits.place.reshaped(eqn.outvars[0].aval.shape), Terms(), picked)

    def _sum(self, eqn: Equation, logits: Logits) -> PerToken | None:
        place, axes = logits.place, tuple(map(int, eqn.params["axes"]))
        if place.axis not in axes or not self._shares_head(logits):
            return None
        terms = logits.offset.plus(Terms(mean=1)).times(logits.off * eqn.invars[0].aval.shape[place.axis])
        at_label = logits.offset.plus(Terms(picked=1)).times(logits.on - logits.off)
        total = Total(logits.factors, place.ids.shape, axes) if logits.factors or len(axes) > 1 else None
        return PerToken(place.reshaped(place.tokens), terms, at_label if any(at_label) else None, total)

    def _of_exponentials(self, eqn: Equation, value: Exponentials) -> Derived | None:
        name, place = eqn.primitive.name, value.place
        if place.axis is not None:
            is_sum = name == "reduce_sum" and tuple(eqn.params["axes"]) == (place.axis,)
            return replace(value, place=place.reshaped(place.tokens)) if is_sum else None
        if name == "log":
            self.has_lse = True
            return PerToken(place, value.offset.plus(Terms(lse=1)))
        return value if name == "abs" else None

    def _of_row(self, eqn: Equation, row: PerToken) -> Derived | None:
        name, terms = eqn.primitive.name, row.terms
        if name == "is_finite":
            return IsFinite(row.place, terms)
        if name == "stop_gradient" and terms.has_only("largest", "stopped"):
            return PerToken(row.place, Terms(stopped=terms.largest + terms.stopped))
        exponent = number(self.graph, eqn.invars[1]) if name == "pow" else eqn.params.get("y")
        return (
            _squared(row, row)
            if name == "square" or (name in ("integer_pow", "pow") and exponent == 2)
            else None
        )
