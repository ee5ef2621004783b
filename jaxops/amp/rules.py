"""Autocast's choice of dtype for one op."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.amp import lists
from jaxops.amp.values import Role, Value
from jaxops.base import compat, validate
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, common_dtype
from jaxops.base.settings import Settings
from jaxops.dispatch.op import listed_ops
from jaxops.ir.jaxprs import Equation
from jaxops.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Rules:
    half: np.dtype
    level: str
    promote: bool
    products: frozenset[str]  # JAX's and ours.
    low: frozenset[str]
    full: frozenset[str]
    forced: frozenset[str]  # Those that the user listed in `low`, which no request for precision overrides.
    # Whether elementwise steps are float32, in chains. Otherwise they follow their inputs and the lists.
    has_chains: bool
    # The ops that the user listed, and that fusion would run in another dtype than the list says.
    kept_apart: frozenset[str] = frozenset()
    fuses: bool = False
    recipe: Recipe | None = None
    # Those of the ops and kernels that autocast puts in, with or without fusion.
    settings: Settings | None = None
    # In a backward pass, products keep their float32 sums, which may be a float32 weight's gradient.
    backward: bool = False
    # Whether a `grad` inside autocast made the call around, if fusion or a recipe is on.
    is_differentiated: bool = False
    # That of the `jax.checkpoint` around, if fusion is on.
    checkpoint_policy: Callable[..., Any] | None = None
    # Whether some of the arguments stand for quantised weights.
    has_packed: bool = False
    # Whether a scan is around.
    is_in_loop: bool = False
    # Whether chains have a derivative rule that recomputes them.
    recomputes: bool = True
    is_inside_chain: bool = False
    # Whether a function with a derivative rule of its own is around.
    is_inside_rule: bool = False
    # Whether these are the steps of one block of a tiled region.
    is_inside_block: bool = False

    def at(self, eqn: Equation) -> "Rules":
        return (
            dataclasses.replace(self, backward=True)
            if not self.backward and compat.is_transposed(eqn)
            else self
        )

    def inside(self, call: Equation) -> "Rules":
        is_new = (self.fuses or self.recipe) and not self.is_differentiated and compat.is_differentiated(call)
        return dataclasses.replace(self, is_differentiated=True) if is_new else self

    def inside_chain(self) -> "Rules":
        return dataclasses.replace(self, is_inside_chain=True, fuses=False)

    @property
    def casts(self) -> bool:
        """A policy that computes in full precision changes no dtype, but can still fuse and quantise."""
        return self.half in (BFLOAT16, FLOAT16)

    @property
    def rounds_products(self) -> bool:
        """Whether some may lose digits, to the compute dtype or to the recipe. Then it needs a plan."""
        return self.casts or self.recipe is not None

    def dtype(self, name: str, values: Sequence[Value]) -> np.dtype:
        """For an op that the lists can name, given its float operands."""
        if name in self.low:
            misfit = name not in self.products and any(value.role is Role.MISFIT for value in values)
            return FLOAT32 if misfit else self.half
        if name in self.full or self.level == "OD" or any(value.role is Role.MISFIT for value in values):
            return FLOAT32
        if self.has_chains and name in lists.ELEMENTWISE:
            return FLOAT32
        if name in lists.COMPARISONS:  # Rounding an operand could change the answer.
            return common_dtype(*(value.aval.dtype for value in values))
        votes = {
            self.half if value.role is Role.DEFERRED else value.aval.dtype
            for value in values
            if value.role is not Role.CONSTANT
        }
        if votes and not self.promote and (self.level == "O2" or len(votes) > 1):
            return self.half
        return common_dtype(*votes or [FLOAT32])

    def argument(self, array: Any) -> Value:
        """At O2 a function's float32 inputs are its half parameters."""
        value = Value(array)
        defers = self.level == "O2" and value.is_castable and value.aval.dtype == FLOAT32
        return Value(array, Role.DEFERRED) if defers else value


def _listed(argument: str, names: Any) -> frozenset[str]:
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a sequence of op names; got {names!r}")
    allowed = sorted(lists.KNOWN | lists.ALIASES.keys() | listed_ops().keys())
    spelled = (validate.one_of(f"each op in {argument}", name, allowed) for name in names)
    return frozenset(lists.ALIASES.get(name, name) for name in spelled)


def checked_rules(half: np.dtype, level: Any, promote: Any, low: Any, full: Any) -> Rules:
    name = level.strip().upper() if isinstance(level, str) else None
    if name not in lists.FULL:
        raise ValueError(f"level must be one of 'OD', 'O1', 'O2'; got {level!r}")
    low, full = _listed("low", low), _listed("full", full)
    if low & full:
        raise ValueError(f"an op can't be in both low and full; got {sorted(low & full)}")
    promote = validate.flag("promote", promote)
    products = lists.PRODUCTS | {op for op, multiplies in listed_ops().items() if multiplies}
    return Rules(
        half,
        name,
        promote,
        products,
        (products - full) | low,
        (lists.FULL[name] - low) | full,
        forced=low | products if "dot_general" in low else low,
        has_chains=half.itemsize == 2 and name == "O1" and promote and low <= products,
        # A fused op takes its dtype from its product.
        kept_apart=(full | low) - products if "dot_general" in full else full,
    )
