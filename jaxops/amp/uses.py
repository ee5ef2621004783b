"""What reads a value, and how that carries back through one step."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxops.amp import lists
from jaxops.amp.requests import Request, static_size
from jaxops.ir.jaxprs import Equation

JOINS = ("concatenate", "stack")
_ROUNDINGS = ("ceil", "floor", "round")
_TAKE_INDICES = lists.LOOKUPS | {"dynamic_slice", "dynamic_update_slice"}
# Elementwise too, on the way to an index or a phase.
_OF_INTEGERS_OR_COMPLEX = ("and", "complex", "conj", "or", "shift_left", "shift_right_arithmetic", "xor")


class IntegerUse(enum.IntEnum):
    """What a value would serve as, if it were a whole number."""

    QUANTISED = 0  # Only scaled or multiplied, like the levels of a quantised activation.
    COUNT = 1
    INDEX = 2  # Or compared, as for a one-hot. It may be scaled on its way there.


class Use(NamedTuple):
    is_exact: bool = False  # Something takes it as it is.
    products: int = 0  # How many take a 16-bit copy of it, at most moved on the way. 2 stands for more too.
    # The others look through elementwise steps.
    selected_along: float = math.inf  # The shortest axis along which a maximum or a sort reads it.
    whole: IntegerUse = IntegerUse.QUANTISED
    needs_digits: Request | None = None

    @property
    def only_feeds_products(self) -> bool:
        return self.products > 0 and not self.is_exact

    @property
    def exactly(self) -> "Use":
        """Of an input of an elementwise step, whose result has this use."""
        return self._replace(is_exact=True, products=0)


EXACT, ROUNDED = Use(is_exact=True, whole=IntegerUse.COUNT), Use(products=1)


def joined(uses: Sequence[Use]) -> Use:
    return Use(
        any(use.is_exact for use in uses),
        min(sum(use.products for use in uses), 2),
        min(use.selected_along for use in uses),
        max(use.whole for use in uses),
        next(filter(None, (use.needs_digits for use in uses)), None),
    )


def _is(aval: Any, kind: type) -> bool:
    return jnp.issubdtype(aval.dtype, kind)


def _need(eqn: Equation, use: Use) -> Request | None:
    name, first, out = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    if name in ("cos", "rem", "sin", "tan") or (
        name in ("exp", "exp2", "expm1") and _is(out, jnp.complexfloating)
    ):
        return Request.PHASE if _is(out, jnp.inexact) else None
    if name in _ROUNDINGS or (_is(first, jnp.floating) and _is(out, jnp.integer)):
        return Request.INDEX if use.whole else None
    return None


def reads_of(eqn: Equation, use: Use) -> list[Use]:
    """Of the inputs of a step that is neither a product nor a call."""
    name, count = eqn.primitive.name, len(eqn.invars)
    if name in lists.ELEMENTWISE or name in ("convert_element_type", *_OF_INTEGERS_OR_COMPLEX):
        read = use.exactly._replace(needs_digits=_need(eqn, use) or use.needs_digits)
        scaled = read._replace(whole=IntegerUse.QUANTISED) if use.whole is IntegerUse.COUNT else read
        return [scaled, scaled] if name == "mul" else [scaled, read] if name == "div" else [read] * count
    if name in lists.SELECTIONS:
        params = eqn.params
        axes = params.get(
            "axes", [params.get("dimension", params.get("axis", params.get("reduction_dimension", -1)))]
        )
        return [
            EXACT._replace(selected_along=static_size([eqn.invars[0].aval.shape[axis] for axis in axes]))
        ] * count
    index = EXACT._replace(whole=IntegerUse.INDEX)
    if name in lists.COMPARISONS:
        return [index] * count
    moved = use if name in lists.MOVES or name in JOINS else EXACT
    return [
        index if name in _TAKE_INDICES and place and _is(var.aval, jnp.integer) else moved
        for place, var in enumerate(eqn.invars)
    ]
