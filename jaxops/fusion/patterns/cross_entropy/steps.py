"""The steps that a loss adds to a softmax: picking the label's logit, sums, a z-loss and an argmax."""

import dataclasses
from typing import NamedTuple

from jaxops.fusion.patterns.cross_entropy.labels import Labels, gathered, targets_in
from jaxops.ir.arranging import refined
from jaxops.ir.axes import Layout, size_of
from jaxops.ir.conditions import Weights
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation
from jaxops.ir.softmax.reader import LSE, STOPPED_Z, Combination, Form, Inputs, Quantity, Reader, Z

# z[label], mean(z), logsumexp(z)² and argmax(z)
PICKED, MEAN, SQUARE, ARGMAX = "picked", "mean", "square", "argmax"


class AtLabel(NamedTuple):
    """A term that a label out of range loses."""

    term: object
    labels: Labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Total(Quantity):
    """What is left of a sum over the classes that also weighted the tokens, or summed over them."""

    tokens: Layout


def _at_label(terms: Combination, labels: Labels) -> Combination:
    return Combination({AtLabel(key, labels): value for key, value in terms.with_z_as(PICKED).items()})


class LossReader(Reader):
    def _read_all(self) -> None:
        if self.summed:
            raise UnlikeError(self.total, "a mask hides terms of the sum: put -inf in the logits instead")
        super()._read_all()

    def read(self, eqn: Equation, inputs: Inputs) -> Quantity | None:
        name, value = eqn.primitive.name, self.as_z(inputs[0])
        if not value or value.form is not Form.SUM:
            return super().read(eqn, inputs)
        is_bare, terms = value.is_bare(Form.SUM), value.terms
        if (
            name == "argmax"
            and is_bare
            and terms.get(Z, terms.get(STOPPED_Z, 0)) > 0
            and self.is_over_keys(eqn, value)
        ):
            is_in_order = value.layout.along(eqn.params["axes"]) == self.keys
            return (
                Quantity(value.layout.without(eqn.params["axes"]), Combination({ARGMAX: 1}), Form.FINAL)
                if is_in_order
                else None
            )
        if name in ("gather", "reduce_sum") and Z in terms and STOPPED_Z not in terms and not any(inputs[1:]):
            if any(isinstance(key, AtLabel) for key in terms):
                return None
            if name == "reduce_sum":
                return self._summed(eqn, value)
            found = gathered(self.graph, eqn, value.layout, self.keys) if is_bare else None
            return found and Quantity(found[1], _at_label(terms, found[0]))
        if is_bare and terms.keys() == {LSE} and (factor := self._other_factor(eqn, inputs, value)):
            return Quantity(value.layout, Combination({SQUARE: terms[LSE] * factor}))
        return super().read(eqn, inputs)

    def _other_factor(self, eqn: Equation, inputs: Inputs, value: Quantity) -> float | None:
        """If the step multiplies a multiple of the logsumexp by another."""
        name, other = eqn.primitive.name, inputs[-1]
        exponent = self.graph.number(eqn.invars[1]) if name == "pow" else eqn.params.get("y")
        if name == "square" or (name in ("integer_pow", "pow") and exponent == 2):
            return value.terms[LSE]
        is_alike = name == "mul" and other and other.is_bare(Form.SUM) and other.layout == value.layout
        return other.terms[LSE] if other and is_alike and other.terms.keys() == {LSE} else None

    def _summed(self, eqn: Equation, value: Quantity) -> Quantity | None:
        layout, axes = value.layout, eqn.params["axes"]
        if not (pair := refined(layout, Layout((self.keys,)))):
            return None
        layout, classes = pair[0], set(pair[1].axes)
        if not classes <= set(layout.along(axes)):
            return None
        rests = ((dim, tuple(axis for axis in dim if axis not in classes)) for dim in layout.dims)
        tokens = layout.with_dims(rest for dim, rest in rests if rest or not dim)
        if (targets := targets_in(value.weights, tokens.axes, self.keys)) is None:
            return None
        terms = value.terms.with_z_as(MEAN).times(targets.off * size_of(self.keys))
        if targets.labels:
            terms = terms.plus(_at_label(value.terms, targets.labels), targets.on - targets.off)
        if targets.rest == Weights() and layout.without(axes).axes == tokens.axes:
            return Quantity(layout.without(axes), terms)
        return Total(layout.without(axes), terms, Form.FINAL, targets.rest, tokens=tokens)
