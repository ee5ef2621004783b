"""A normal form for elementwise functions of one array, z: polynomials in z and in one call f(polynomial).

Every activation has that form, and it doesn't depend on the order or grouping of the operations.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Optional

# Constants written with six or seven digits agree, as float32's own roundings do.
_TOLERANCE = 2e-6
# No activation has a higher power of z, or of its call. Without a limit, each product could triple the terms.
_MAX_POWER = 3


@dataclasses.dataclass(frozen=True)
class Formula:
    terms: dict[tuple[int, int], float]  # Coefficients, by the powers of z and of the call.
    function: str | None = None
    argument: Optional["Formula"] = None

    @property
    def value(self) -> float | None:
        """If it is a constant."""
        return self.terms.get((0, 0), 0.0) if self.terms.keys() <= {(0, 0)} else None

    def has_call_of(self, other: "Formula") -> bool:
        if self.argument is None or other.argument is None:
            return self.argument is other.argument
        return self.function == other.function and self.argument.matches(other.argument)

    def matches(self, other: "Formula") -> bool:
        return (
            self.terms.keys() == other.terms.keys()
            and self.has_call_of(other)
            and all(math.isclose(c, other.terms[key], rel_tol=_TOLERANCE) for key, c in self.terms.items())
        )


Z = Formula({(1, 0): 1.0})


def constant(value: float) -> Formula:
    return Formula({(0, 0): value} if value else {})


def _combined(a: Formula, b: Formula, terms: list[tuple[tuple[int, int], float]]) -> Formula | None:
    if a.function and b.function and not a.has_call_of(b):
        return None
    sums: dict[tuple[int, int], float] = collections.defaultdict(float)
    for key, coefficient in terms:
        sums[key] += coefficient
    # Terms that cancel are kept: (z + 1e9) - 1e9 is not z.
    return dataclasses.replace(a if a.function else b, terms=dict(sums))


def _add(a: Formula, b: Formula) -> Formula | None:
    return _combined(a, b, [*a.terms.items(), *b.terms.items()])


def _multiply(a: Formula, b: Formula) -> Formula | None:
    if not (a.terms and b.terms) and (a.value is None or b.value is None):
        return None  # Zero times infinity is not zero.
    products = [((i + k, j + m), c * d) for (i, j), c in a.terms.items() for (k, m), d in b.terms.items()]
    return None if any(max(powers) > _MAX_POWER for powers, _ in products) else _combined(a, b, products)


def _scaled(a: Formula, factor: float) -> Formula:
    return dataclasses.replace(a, terms={key: c * factor for key, c in a.terms.items()})


def power(a: Formula, exponent: float | None) -> Formula | None:
    if exponent not in range(1, _MAX_POWER + 1):
        return None
    result: Formula | None = a
    for _ in range(int(exponent or 0) - 1):
        result = result and _multiply(result, a)
    return result


def _call(function: str, a: Formula) -> Formula | None:
    return None if a.function or a.value is not None else Formula({(0, 1): 1.0}, function, a)


def _maximum(a: Formula, b: Formula) -> Formula | None:
    if a.value == 0:
        a, b = b, a
    return _call("max", a) if b.value == 0 else None


_FUNCTIONS = ("erf", "erfc", "logistic", "tanh")
CALLS = (*_FUNCTIONS, "max")
# By primitive. None stands for a result that has no such form.
RULES: dict[str, Callable[..., Formula | None]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _scaled(b, -1)),
    "neg": lambda a: _scaled(a, -1),
    "mul": _multiply,
    "div": lambda a, b: _scaled(a, 1 / b.value) if b.value else None,
    "square": lambda a: power(a, 2),
    "pow": lambda a, b: power(a, b.value),
    "max": _maximum,
    **{name: functools.partial(_call, name) for name in _FUNCTIONS},
    "pvary": lambda a: a,
}
