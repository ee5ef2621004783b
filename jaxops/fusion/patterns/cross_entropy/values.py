"""What a variable means, in terms of a layer's logits z."""

import dataclasses
from typing import NamedTuple

from jaxops.fusion.patterns.cross_entropy.layout import TokenLayout
from jaxops.ir.jaxprs import Var


class Terms(NamedTuple):
    """A sum of numbers that each token has, by their coefficients."""

    largest: float = 0  # max(z), which has a derivative. No kernel gives that, so it must cancel.
    stopped: float = 0  # stop_gradient(max(z))
    lse: float = 0  # logsumexp(z)
    picked: float = 0  # z[label]
    mean: float = 0  # mean(z)
    square: float = 0  # logsumexp(z)²

    def plus(self, other: "Terms", factor: float = 1) -> "Terms":
        return Terms(*(mine + factor * theirs for mine, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Terms":
        return Terms().plus(self, factor)

    def has_only(self, *names: str) -> bool:
        return not any(value for name, value in self._asdict().items() if name not in names)


class LogitTransform(NamedTuple):
    """z is `cap * tanh(scale * (product + bias))`, or has no cap and no tanh."""

    bias: Var | None = None
    scale: float = 1
    cap: float | None = None


@dataclasses.dataclass(frozen=True)
class Logits:
    """weights * (z + offset), where the weights are `on` at the label and `off` elsewhere."""

    place: TokenLayout
    head: LogitTransform = dataclasses.field(default_factory=LogitTransform)
    offset: Terms = dataclasses.field(default_factory=Terms)
    on: float = 1
    off: float = 1
    factors: tuple[Var, ...] = ()  # More weights, which are the same all along the vocabulary.
    is_stopped: bool = False  # By stop_gradient.

    @property
    def is_even(self) -> bool:
        return self.on == self.off and not self.factors

    @property
    def is_z(self) -> bool:
        return self.is_even and self.on == 1 and not any(self.offset)


@dataclasses.dataclass(frozen=True)
class Exponentials:
    """exp(z + offset), or their sum if the place has no vocabulary."""

    place: TokenLayout
    offset: Terms


class Total(NamedTuple):
    """What is left of a sum over the vocabulary that also weighted the tokens, or summed over them."""

    factors: tuple[Var, ...]
    shape: tuple[int, ...]  # Of the logits, with 1 for the vocabulary.
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class PerToken:
    """One number for each token: `terms` plus `at_label`, of which a label out of range loses the second."""

    place: TokenLayout
    terms: Terms
    at_label: Terms | None = None
    total: Total | None = None

    @property
    def is_plain(self) -> bool:
        return self.at_label is None and self.total is None

    @property
    def if_in_range(self) -> Terms:
        return self.terms.plus(self.at_label or Terms())


@dataclasses.dataclass(frozen=True)
class IsFinite:
    place: TokenLayout
    terms: Terms


@dataclasses.dataclass(frozen=True)
class Argmax:
    place: TokenLayout
    head: LogitTransform


Derived = Logits | Exponentials | PerToken | IsFinite | Argmax
