"""Polynomials in named arrays. They don't depend on the order or the grouping of the operations."""

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable

Monomial = frozenset[tuple[Hashable, int]]  # Symbols, with their powers.
# A reciprocal that is written with seven digits agrees, as float32's own rounding does.
TOLERANCE = 1e-6


def monomial(*factors: tuple[Hashable, int]) -> Monomial:
    powers: dict[Hashable, int] = collections.defaultdict(int)
    for symbol, power in factors:
        powers[symbol] += power
    return frozenset(factor for factor in powers.items() if factor[1])


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: dict[Monomial, float]

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        sums: dict[Monomial, float] = collections.defaultdict(float)
        largest: dict[Monomial, float] = collections.defaultdict(float)
        for key, coefficient in terms:
            sums[key] += coefficient
            largest[key] = max(largest[key], abs(coefficient))
        return cls({key: total for key, total in sums.items() if abs(total) > TOLERANCE * largest[key]})

    @classmethod
    def single(cls, coefficient: float, *factors: tuple[Hashable, int]) -> "Polynomial":
        return cls.of([(monomial(*factors), coefficient)])

    @property
    def symbols(self) -> set[Hashable]:
        return {symbol for key in self.terms for symbol, _ in key}

    @property
    def number(self) -> float | None:
        return None if self.symbols else self.terms.get(monomial(), 0.0)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of(
            (monomial(*a, *b), c * d) for a, c in self.terms.items() for b, d in other.terms.items()
        )

    def times(self, factor: float) -> "Polynomial":
        return self * Polynomial.single(factor)

    def power(self, exponent: float | None) -> "Polynomial | None":
        if exponent == 2:
            return self * self
        if exponent != -1 or len(self.terms) != 1:
            return None
        ((key, coefficient),) = self.terms.items()
        return Polynomial.single(1 / coefficient, *((symbol, -power) for symbol, power in key))

    def by_powers_of(self, symbols: Collection[Hashable]) -> dict[Monomial, "Polynomial"]:
        """The coefficient of each product of these symbols."""
        found: dict[Monomial, dict[Monomial, float]] = collections.defaultdict(dict)
        for key, coefficient in self.terms.items():
            own = frozenset(factor for factor in key if factor[0] in symbols)
            found[own][key - own] = coefficient
        return {key: Polynomial(terms) for key, terms in found.items()}

    def is_close(self, other: "Polynomial") -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(value, other.terms[key], rel_tol=TOLERANCE) for key, value in self.terms.items()
        )


ZERO, ONE = Polynomial({}), Polynomial.single(1)
