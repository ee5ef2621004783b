"""The ways in which a program asks for a product's precision, as docs/autocast.md lists them."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxops.amp.rules import Rules
from jaxops.dispatch.op import Op
from jaxops.ir.jaxprs import Equation

REQUEST_SCOPE = "jaxops_request_"


class Origin(NamedTuple):
    """Where a value comes from."""

    is_stored: bool = False  # An argument or a constant array, only moved or cast.
    widened_from: np.dtype | None = None  # By a cast of the user's, and only moved since.
    follows_product: bool = False


class Request(enum.Enum):
    """Each value is the reason that `explain` gives."""

    OUTER = "an outer product stays in its dtype"
    HIGHEST = "it asks for the highest precision"
    ALGORITHM = "its precision names an algorithm"
    BOTH_WIDENED = "both operands were just widened, so the result is float32"
    WIDENED = "an operand was just widened to float32"
    INDEX = "the result becomes an index or a count"
    PHASE = "the result is the argument of a periodic function"
    DISTANCE = "the result is a term of a squared distance"
    ROUTER = "a router: a maximum or a sort reads the result, so that is float32"

    @property
    def keeps_operands(self) -> bool:
        return self not in (Request.BOTH_WIDENED, Request.ROUTER)


def static_size(sizes: Sequence[Any]) -> float:
    """A symbolic size counts as large."""
    size = math.prod(sizes)
    return size if isinstance(size, int) else math.inf


def contracted_size(product: Equation) -> float:
    left, right = (var.aval.shape for var in product.invars[:2])
    if product.primitive is lax.conv_general_dilated_p:
        return static_size([right[axis] for axis in product.params["dimension_numbers"].rhs_spec[1:]])
    ragged = product.params.get("ragged_dot_dimension_numbers")
    (summed, _), _ = ragged.dot_dimension_numbers if ragged else product.params["dimension_numbers"]
    return static_size([left[axis] for axis in summed])


def asks_for_highest(precision: Any) -> bool:
    return lax.Precision.HIGHEST in (precision if isinstance(precision, tuple) else (precision,))


def request_of_op(rules: Rules, op: Op, needs: Request | None) -> Request | None:
    """For one of ours that multiplies. `needs` is why its result needs its digits, if it does."""
    if (op.listed_as or op.name) in rules.forced:
        return None
    return Request.HIGHEST if op.asks_for_precision else needs if op.is_saved_as_product else None


def request_of(
    rules: Rules, product: Equation, left: Origin, right: Origin, needs: Request | None
) -> Request | None:
    """The first that fits, but for a router's. `needs` is why the result needs its digits, if it does."""
    if isinstance(product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return Request.ALGORITHM
    if product.primitive.name in rules.forced:
        return None
    # In a backward pass, the weight gradient of a batch of one is an outer product that nobody asked for.
    if contracted_size(product) <= 1 and not (
        rules.backward and (left.follows_product or right.follows_product)
    ):
        return Request.OUTER
    if asks_for_highest(product.params["precision"]):
        return Request.HIGHEST
    if needs or rules.level == "O2":
        return needs
    if all(each.widened_from is not None and each.widened_from == rules.half for each in (left, right)):
        return Request.BOTH_WIDENED
    for operand, other in ((left, right), (right, left)):
        # Flax widens a 16-bit kernel to meet a float32 activation. That asks for nothing.
        if operand.widened_from is not None and not (operand.is_stored and not other.is_stored):
            return Request.WIDENED
    return None
