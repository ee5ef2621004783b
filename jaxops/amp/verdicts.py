"""Tells the user which products autocast kept out of 16 bits, and why."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from jaxops.amp import lists
from jaxops.amp.plan import plan_of
from jaxops.amp.product import product_p
from jaxops.amp.regions import NAMED_REGION_SCOPE, region_of
from jaxops.amp.requests import REQUEST_SCOPE, Request
from jaxops.amp.rules import Rules
from jaxops.dispatch.op_call import op_p
from jaxops.jaxprs import is_castable

_IN_NAMED_REGION = "it is in full_scopes"


def reason_in(scopes: Sequence[str]) -> str:
    """Of a product inside these scopes, after autocast. It is empty if there was no request."""
    if NAMED_REGION_SCOPE in scopes:
        return _IN_NAMED_REGION
    names = (scope.removeprefix(REQUEST_SCOPE) for scope in scopes if scope.startswith(REQUEST_SCOPE))
    return next((Request[name].value for name in names if name in Request.__members__), "")


def _reasons(rules: Rules, jaxpr: Any, is_named: bool, seen: set[Any]) -> Iterator[str]:
    """For each product that might have been cast, why it wasn't, or else the empty string."""
    for eqn in jaxpr.eqns:
        region = region_of(eqn)
        if region == "full_precision()":
            continue
        op, named = eqn.primitive is op_p and eqn.params["call"].op, is_named or region is not None
        if eqn.primitive is product_p:
            yield ""
        elif op and op.multiplies:
            yield (
                _IN_NAMED_REGION
                if named
                else Request.HIGHEST.value * (op.asks_for_precision and not rules.rounds_operands_of(op))
            )
        elif eqn.primitive.name in lists.PRODUCTS & rules.low and is_castable(eqn.outvars[0].aval):
            request = plan_of(eqn).request
            if request is Request.ALGORITHM:  # That says which dtypes to use, so it is no surprise.
                continue
            yield _IN_NAMED_REGION if named else request.value if request and request.keeps_operands else ""
        else:
            for body in jaxprs_in_params(eqn.params):
                if (body, named) not in seen:
                    seen.add((body, named))
                    yield from _reasons(rules, body, named, seen)


def why_nothing_is_cast(rules: Rules, jaxpr: Any) -> str:
    """Empty unless the planned jaxpr has products, and its requests keep every one out of 16 bits."""
    reasons: dict[str, None] = {}
    for reason in _reasons(rules, jaxpr, False, set()):
        if not reason:
            return ""
        reasons[reason] = None
    return "; ".join(reasons)
