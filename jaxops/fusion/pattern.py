"""What a pattern tells the matcher, and what it may ask of autocast."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.dispatch import Op
from jaxops.ir.custom_rules import Unary
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ir.terms import Bindings, Term
from jaxops.recipe import Recipe


class Caster(Protocol):
    """Runs other spellings of a match's steps as its autocast would. Equal ones do the same."""

    @property
    def rounded(self) -> tuple[str, ...]:
        """The operands that only products read, in the compute dtype."""

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """The jaxpr starts with the match's operands and with its results."""


class Autocast(Protocol):
    """The autocast that is running one match."""

    @property
    def casts(self) -> bool:
        """If not, the policy is float32, and every result must have the dtype that it was traced with."""

    @property
    def level(self) -> str:
        """As `autocast` takes it, in capitals."""

    @property
    def has_wide_cotangent(self) -> bool:
        """Whether, without fusion, the result's gradient would be float32 even if only products read it."""

    @property
    def floats(self) -> list[str]:
        """The names of the operands that are floats."""

    def is_low(self, name: str) -> bool:
        """Whether the op of this name is on the list for the compute dtype."""

    def is_full(self, name: str) -> bool:
        """Whether it is on the list for float32."""

    def dtype(self, name: str, *inputs: str | np.dtype) -> np.dtype:
        """Of an op of this name, given the dtypes of its inputs, or their names among the operands."""

    def is_activation(self, operand: str) -> bool:
        """Whether, without fusion, each product that reads it would round its share of the gradient."""

    def operand_dtype(self, product: Equation) -> np.dtype:
        """The dtype that this `dot_general` would multiply in without fusion."""

    def product_result(self, product: Equation) -> np.dtype:
        """The dtype that this `dot_general` would give without fusion."""

    def recipe(self, product: Equation) -> Recipe | None:
        """If this `dot_general` is to run in 8 bits, how."""

    def caster(self, inputs: Sequence[str], steps: Sequence[Equation]) -> Caster:
        """For jaxprs that take these operands, and do what these steps do."""

    def apply(self, op: Op, operands: Arrays, saved_bytes: int = 0) -> Arrays:
        """Runs the op under the user's `config`, and has `explain` count it."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Match:
    """`run` computes the results from the operands, as the steps did.

    The matcher refuses it, and says why, if anything else needs a step that isn't a result, or if the user
    has kept one out of fusion. So a pattern checks only that the steps mean what its op means.
    """

    steps: Sequence[Equation]  # In the order in which they run.
    operands: Mapping[str, Var]
    results: Mapping[str, Var]
    run: Callable[[Autocast, Arrays], Arrays]
    # For an operand that comes before a broadcast, what its product read.
    read_as: Mapping[str, Var] = dataclasses.field(default_factory=dict)
    # For the steps' results that its op saves, their keys in `Op.checkpoint_names`.
    saves: Mapping[Var, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # Our ops that it stands in for. If the user has listed one in `full`, it is refused too.
    absorbs: tuple[str, ...] = ()
    # Whether a shorter match is as good, so that a refusal is no near miss.
    is_optional: bool = False
    # Whether its op goes without a rounding to 16 bits that the steps make. A float32 policy refuses that.
    skips_rounding: bool = False
    # Whether it multiplies in `Autocast.operand_dtype` into float32, and so suits a request for precision.
    follows_requests: bool = False
    # For `explain`.
    activation: str | None = None
    bias: bool = False
    source: str | None = None  # A tiled region's line. It is empty inside a library's function.


@dataclasses.dataclass(frozen=True)
class Miss:
    """Something that a user might expect to fuse, and the equation that is in the way."""

    at: Equation
    why: str


@dataclasses.dataclass(frozen=True)
class Pattern:
    op: str
    # The candidates at an equation, best first. It is called for each, so it must not search far.
    # It may raise UnlikeError in place of a last miss.
    find: Callable[[Graph, Equation], Iterable[Match | Miss]]
    # JAX's functions with a `custom_jvp` that the graph should show the inside of. Each takes one matrix.
    looks_into: tuple[Unary, ...] = ()
    primitives: tuple[str, ...] = ()  # If it has any, it is asked only about their equations.


@dataclasses.dataclass(frozen=True)
class SecondTier:
    """For what the patterns leave."""

    op: str
    # From the op that has each step, and `least_elements`, to each region's first step and its candidates.
    find: Callable[[Graph, Mapping[Equation, str], int], Iterable[tuple[Equation, Iterable[Match | Miss]]]]
    least_elements: int  # Of a value that starts a region.


def with_terms(
    operands: Mapping[str, Var], terms: Iterable[Term], run: Callable[[Bindings, Autocast, Arrays], Arrays]
) -> dict[str, Any]:
    """A match's `operands` and `run`, for a function that also evaluates these terms."""
    needed = dict.fromkeys(variables(var for term in terms for var in term.operands))
    more = {f"term{index}": var for index, var in enumerate(needed)}

    def run_with_terms(autocast: Autocast, arrays: Arrays) -> Arrays:
        known = {var: arrays[name] for name, var in more.items()}
        return run(known, autocast, {name: arrays[name] for name in operands})

    return {"operands": {**operands, **more}, "run": run_with_terms}


def dtype_for_scaled_operands(autocast: Autocast, product: Equation) -> np.dtype:
    """A scaled operand is rounded again. That is no loss only if the product's result would be rounded.

    In float16 it might also leave the range.
    """
    rounds = autocast.casts and autocast.product_result(product) == BFLOAT16
    return autocast.operand_dtype(product) if rounds else FLOAT32


def rounds_result(autocast: Autocast, product: Equation, dtype: np.dtype) -> bool:
    """Whether the product, left unfused, would give this 16-bit dtype."""
    return autocast.casts and dtype.itemsize == 2 and autocast.product_result(product) == dtype
