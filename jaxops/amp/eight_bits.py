"""Which matmuls autocast runs in 8 bits, and why it leaves each of the others."""

import contextlib
import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from jaxops.amp.plan import multiplies, plan_of
from jaxops.amp.regions import HALF_SCOPE
from jaxops.amp.requests import Request, static_size
from jaxops.amp.rules import Rules
from jaxops.base import compat
from jaxops.dispatch.op_call import op_p
from jaxops.fusion.accounts import PUT_GRAD_OUTSIDE
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, is_castable
from jaxops.ir.walk import is_or_contains, rewrite, walk
from jaxops.recipe import Recipe, least_side

_REASON_SCOPE, _LAST_SCOPE = "jaxops_not_in_8_bits_", "jaxops_last_matmul"


class Spared(enum.Enum):
    """Each value is the reason that `explain` gives."""

    NAMED = "it is in half_scopes"
    LISTED = "it is listed in full"
    PRECISION = "it asks for precision, or needs it"
    ROUTER = "it is a router"
    NO_LAYER = "it is no dense layer"
    ATTENTION = "it is one of attention's own matmuls"
    NO_WEIGHT = "neither operand is a stored weight"
    HEAD = "it is a head, or a softmax reads its result"
    SMALL = "it is too small to gain, not counting any vmap outside autocast"
    SHARDED = "it would have to merge a sharded axis with another"
    INNER_AUTOCAST = "an autocast inside has cast it already, so give that one `quantize`"
    TILED = "it runs in blocks"
    OWN_RULE = "it is inside a function with a derivative rule of its own"
    GRAD_INSIDE = PUT_GRAD_OUTSIDE


_OF_OPS = {
    "dot_product_attention": Spared.ATTENTION,
    "linear_cross_entropy": Spared.HEAD,
    "tiled": Spared.TILED,
}


def why_op_is_spared(name: str) -> Spared | None:
    return _OF_OPS.get(name)


@contextlib.contextmanager
def spared_scope(reasons: Iterable[Spared | None]) -> Iterator[None]:
    """Tells `explain`."""
    with contextlib.ExitStack() as stack:
        for reason in dict.fromkeys(filter(None, reasons)):
            stack.enter_context(jax.named_scope(_REASON_SCOPE + reason.name))
        yield


def spared_in(scopes: Sequence[str]) -> str:
    names = (scope.removeprefix(_REASON_SCOPE) for scope in scopes if scope.startswith(_REASON_SCOPE))
    reasons = ", and ".join(Spared[name].value for name in dict.fromkeys(names))
    return reasons and f"not in 8 bits: {reasons}"


def _last_matmuls(jaxpr: Any, feeding: Sequence[bool], callers: tuple[Equation, ...] = ()) -> Iterator[Any]:
    """The paths of those whose results reach no other. `feeding` says which of the jaxpr's results do."""
    body = jaxprs.opened(jaxpr)
    read = set(jaxprs.variables(itertools.compress(body.outvars, feeding)))
    for eqn in reversed(body.eqns):
        feeds = [var in read for var in eqn.outvars]
        if multiplies(eqn) and not any(feeds):
            yield *callers, eqn
        elif is_call(eqn, Call.DIRECT):
            yield from _last_matmuls(body_of(eqn), feeds, (*callers, eqn))
        if any(feeds) or is_or_contains(eqn, multiplies):
            read.update(jaxprs.variables(eqn.invars))


def with_last_matmuls_marked(jaxpr: Any) -> Any:
    """Inside loops and branches, only the last of the whole program counts."""
    visits = walk(jaxpr, lambda eqn: eqn.primitive is not op_p)
    last = {*[visit.path for visit in visits if multiplies(visit.eqn)][-1:], *_last_matmuls(jaxpr, ())}
    return rewrite(jaxpr, lambda visit, eqn: jaxprs.in_scope(eqn, _LAST_SCOPE) if visit.path in last else eqn)


def weight_side(product: Equation) -> int:
    """Which operand of a `dot_general` is the more like a weight."""
    origins = plan_of(product).origins
    return max(
        (1, 0),
        key=lambda side: (
            not origins[side].follows_product,
            origins[side].is_stored,
            -product.invars[side].aval.ndim,
        ),
    )


def _dense_sizes(eqn: Equation) -> tuple[Any, ...] | Spared:
    """As an op gives them."""
    if eqn.primitive is op_p:
        call = eqn.params["call"]
        sizes = call.op.dense_sizes(call.example(var.aval for var in eqn.invars))
        return sizes or why_op_is_spared(call.op.name) or Spared.NO_LAYER
    if eqn.primitive is not lax.dot_general_p or not all(
        is_castable(var.aval) for var in (*eqn.invars, *eqn.outvars)
    ):
        return Spared.NO_LAYER
    summed, (batch, _) = eqn.params["dimension_numbers"]
    if eqn.invars[0] is eqn.invars[1] or all(origin.follows_product for origin in plan_of(eqn).origins):
        return Spared.NO_WEIGHT
    if batch:
        return Spared.NO_LAYER
    side = weight_side(eqn)
    x, w = eqn.invars[1 - side].aval, eqn.invars[side].aval
    rows, features = (
        [axis for axis in range(y.ndim) if axis not in summed[place]]
        for y, place in ((x, 1 - side), (w, side))
    )
    merged = (x, summed[1 - side]), (w, summed[side]), (w, features)
    if any(len(axes) > 1 and any(y.sharding.spec.partitions[axis] for axis in axes) for y, axes in merged):
        return Spared.SHARDED
    return tuple(math.prod(y.shape[axis] for axis in axes) for y, axes in ((x, rows), *merged[1:]))


def why_spared(rules: Rules, eqn: Equation) -> Spared | None:
    """For an equation that multiplies, under rules with a recipe."""
    assert rules.recipe
    plan, scopes = plan_of(eqn), compat.scope_names(eqn)
    if rules.is_inside_rule:
        return Spared.OWN_RULE
    if rules.backward or rules.is_differentiated or compat.is_differentiated(eqn):
        return Spared.GRAD_INSIDE
    if HALF_SCOPE in scopes:
        return Spared.NAMED
    if plan.request:
        return Spared.ROUTER if plan.request is Request.ROUTER else Spared.PRECISION
    if isinstance(sizes := _dense_sizes(eqn), Spared):
        return sizes
    if rules.full & {"linear", eqn.primitive.name}:
        return Spared.LISTED
    sides = [static_size([size]) for size in sizes]
    # Logits may leave the function. The last matmul of a block narrows, and that of a language model widens.
    widens_last = (
        _LAST_SCOPE in scopes and sides[-1] > sides[-2] and any(each.follows_product for each in plan.origins)
    )
    if widens_last or plan.uses[0].selected_along == sides[-1] < math.inf:
        return Spared.HEAD
    return Spared.SMALL if min(sides) < least_side(rules.recipe) else None


def recipe_for(rules: Rules, eqn: Equation) -> Recipe | None:
    return rules.recipe if rules.recipe and multiplies(eqn) and not why_spared(rules, eqn) else None


def reasons_among(rules: Rules, steps: Iterable[Equation]) -> list[Spared | None]:
    return [why_spared(rules, step) for step in steps if rules.recipe and multiplies(step)]
