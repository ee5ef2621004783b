"""Tells the user which products autocast kept out of 16 bits, and why."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxops.amp import lists
from jaxops.amp.plan import plan_of
from jaxops.amp.product import product_p
from jaxops.amp.regions import INNER_AUTOCAST_SCOPE, NAMED_REGION_SCOPE, region_of
from jaxops.amp.requests import REQUEST_SCOPE, Request, contracted_size, static_size
from jaxops.amp.rules import Rules
from jaxops.dispatch.op_call import op_p
from jaxops.ir.calls import trips
from jaxops.ir.jaxprs import Equation, is_castable
from jaxops.ir.walk import fold

_IN_NAMED_REGION = "it is in full_scopes"
# Of the multiply-adds. Routers stay far below it.
_NOTABLE_SHARE = 0.1


def reason_in(scopes: Sequence[str]) -> str:
    """Of a product inside these scopes, after autocast. It is empty if there was no request."""
    if NAMED_REGION_SCOPE in scopes:
        return _IN_NAMED_REGION
    if INNER_AUTOCAST_SCOPE in scopes:
        return "an autocast around it has a float32 policy"
    names = (scope.removeprefix(REQUEST_SCOPE) for scope in scopes if scope.startswith(REQUEST_SCOPE))
    return next((Request[name].value for name in names if name in Request.__members__), "")


class _Verdict(NamedTuple):
    """On a product that might have been cast."""

    reason: str  # Why it wasn't, or the empty string.
    work: float  # Its multiply-adds.
    is_widened_layer: bool = False  # A stored weight meets an activation that was just widened.
    is_settled: bool = False  # By an inner autocast, whatever is around it.


def _verdict(rules: Rules, eqn: Equation) -> _Verdict | None:
    plan, is_ours = plan_of(eqn), eqn.primitive is op_p and eqn.params["call"].op.multiplies
    if not (is_ours or eqn.primitive is product_p):
        # An algorithm says which dtypes to use, so it is no surprise.
        is_listed = eqn.primitive.name in lists.PRODUCTS & rules.low and plan.request is not Request.ALGORITHM
        if not (is_listed and is_castable(eqn.outvars[0].aval)):
            return None
    depth = (
        contracted_size(eqn)
        if eqn.primitive.name in lists.PRODUCTS
        else static_size(eqn.invars[0].aval.shape[-1:])
    )
    work = depth * static_size(eqn.outvars[0].aval.shape)
    reason = plan.request.value if plan.request and plan.request.keeps_operands else ""
    is_widened_layer = plan.request is Request.WIDENED and any(each.is_stored for each in plan.origins)
    return _Verdict(reason, work, is_widened_layer, is_settled=eqn.primitive is product_p)


def _added(counts: Iterable[Counter[_Verdict]]) -> Counter[_Verdict]:
    total = Counter[_Verdict]()
    for each in counts:
        total.update(each)
    return total


def _verdicts(rules: Rules, jaxpr: Any) -> Counter[_Verdict]:
    """With how often each runs."""

    def of_equation(eqn: Equation, inner: list[Counter[_Verdict]]) -> Counter[_Verdict]:
        found, region = Counter[_Verdict](), region_of(eqn)
        if region in (None, "full_scopes"):
            own = _verdict(rules, eqn)
            for verdict, count in ({own: 1} if own else _added(inner)).items():
                is_named = region and not verdict.is_settled
                found[_Verdict(_IN_NAMED_REGION, verdict.work) if is_named else verdict] += count * trips(eqn)
        return found

    return fold(jaxpr, of_equation, _added)


def warning_for(rules: Rules, jaxpr: Any) -> str | None:
    """If requests keep all of a planned jaxpr's products out of 16 bits, or many that hardly meant to ask."""
    verdicts = _verdicts(rules, jaxpr)
    if verdicts and all(verdict.reason for verdict in verdicts):
        reasons = "; ".join(dict.fromkeys(verdict.reason for verdict in verdicts))
        return (
            f"autocast runs none of this function's matmuls in {rules.half}: {reasons}. "
            'To override that, pass low=["matmul"].'
        )
    layers = Counter({verdict: count for verdict, count in verdicts.items() if verdict.is_widened_layer})
    # The largest is left out of the reckoning, since a head in float32 is usually meant.
    largest = max((verdict.work for verdict in layers), default=0)
    widened, total = (
        sum(each.work * count for each, count in some.items()) - largest for some in (layers, verdicts)
    )
    if layers.total() < 2 or widened < _NOTABLE_SHARE * total:
        return None
    return (
        f"autocast leaves {layers.total()} of this function's {verdicts.total()} matmuls in float32, "
        "because a 16-bit activation is widened just before each, as a float32 Flax layer does. "
        'Give those layers a 16-bit dtype, or drop your own casts, or pass low=["matmul"]. '
        "If float32 is meant, name them in full_scopes."
    )
