"""What autocast must know of an equation beyond its inputs: where they come from, and what reads its results.

Both are followed through nested calls. A jaxpr that several calls share is planned once for each context.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxops import compat, jaxprs
from jaxops.amp import lists
from jaxops.amp.regions import region_of
from jaxops.amp.requests import Origin, Request, contracted_size, request_of, static_size
from jaxops.amp.rules import Rules
from jaxops.amp.values import CAST_SCOPE
from jaxops.dispatch.op_call import op_p
from jaxops.dtypes import FLOAT32
from jaxops.jaxprs import Equation, Var, is_castable, opened


class Use(NamedTuple):
    """What reads a value."""

    is_exact: bool = False  # Something takes it as it is.
    products: int = 0  # How many take a 16-bit copy of it, at most moved on the way. 2 stands for more too.
    # The shortest axis along which a maximum or a sort reads it, through elementwise steps alone.
    selected_along: float = math.inf

    @property
    def only_feeds_products(self) -> bool:
        return self.products > 0 and not self.is_exact


ARGUMENT, EXACT, _ROUNDED = Origin(is_stored=True), Use(is_exact=True), Use(products=1)


@dataclasses.dataclass(frozen=True)
class Plan:
    origins: tuple[Origin, ...]  # Of the inputs.
    reads: tuple[Use, ...]  # Of the inputs, by this equation and what follows from it.
    uses: tuple[Use, ...]  # Of the results.
    request: Request | None = None


class _Planned(dict[str, Any]):
    """An equation's parameters, with a plan that JAX doesn't see and that survives `eqn.replace`."""

    plan: Plan


def plan_of(eqn: Equation) -> Plan:
    if isinstance(eqn.params, _Planned):
        return eqn.params.plan
    return Plan((Origin(),) * len(eqn.invars), (EXACT,) * len(eqn.invars), (EXACT,) * len(eqn.outvars))


# The calls whose body takes their operands and gives their results.
_TRANSPARENT = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "shard_map"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_JOINS = ("concatenate", "stack")
# Eager calls must find the same jaxprs each time, or they would be compiled again.
_remembered: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _once(jaxpr: Any, key: Any, compute: Callable[[], Any]) -> Any:
    cache = _remembered.setdefault(jaxpr, {})
    if key not in cache:
        cache[key] = compute()
    return cache[key]


def _read(origins: dict[Var, Origin], variables: Sequence[Var]) -> tuple[Origin, ...]:
    return tuple(Origin() if isinstance(var, Literal) else origins[var] for var in variables)


def _origins(rules: Rules, jaxpr: Any, inputs: tuple[Origin, ...]) -> dict[Var, Origin]:
    def compute() -> dict[Var, Origin]:
        body = opened(jaxpr)
        known = dict.fromkeys(body.constvars, ARGUMENT) | dict(zip(body.invars, inputs, strict=True))
        for eqn in body.eqns:
            known.update(zip(eqn.outvars, _made(rules.at(eqn), eqn, _read(known, eqn.invars)), strict=True))
        return known

    return _once(jaxpr, (rules, inputs), compute)


def _made(rules: Rules, eqn: Equation, inputs: tuple[Origin, ...]) -> Sequence[Origin]:
    name = eqn.primitive.name
    if name in _TRANSPARENT:
        body = eqn.params[_TRANSPARENT[name]]
        return _read(_origins(rules, body, inputs), opened(body).outvars)
    if name in lists.MOVES:
        return inputs * len(eqn.outvars) if len(inputs) == 1 else inputs[:1] * len(eqn.outvars)
    if name in _JOINS and len(set(inputs)) == 1:
        return inputs[:1]
    if name == "convert_element_type":
        old, new = eqn.invars[0].aval, eqn.params["new_dtype"]
        if old.dtype == new:
            return inputs
        # Transposing a cast down makes one up, which is no more the user's than those of an inner autocast.
        is_users = not rules.backward and CAST_SCOPE not in compat.scope_names(eqn)
        widens = is_users and is_castable(old) and new == FLOAT32
        return [inputs[0]._replace(widened_from=np.dtype(old.dtype) if widens else None)]
    follows = _multiplies(eqn) or any(origin.follows_product for origin in inputs)
    return [Origin(follows_product=follows)] * len(eqn.outvars)


def _multiplies(eqn: Equation) -> bool:
    return eqn.primitive.name in lists.PRODUCTS or (
        eqn.primitive is op_p and eqn.params["call"].op.multiplies
    )


def _loop_inputs(rules: Rules, body: Any, inputs: tuple[Origin, ...], carry: range) -> tuple[Origin, ...]:
    """A carried value is computed, unless the loop only passes it on."""
    results = _read(_origins(rules, body, inputs), opened(body).outvars)
    carried = (
        first if first == later else Origin(follows_product=first.follows_product or later.follows_product)
        for first, later in zip(inputs[carry.start : carry.stop], results, strict=False)
    )
    return *inputs[: carry.start], *carried, *inputs[carry.stop :]


def _control_flow(rules: Rules, eqn: Equation, inputs: tuple[Origin, ...]) -> dict[str, Any]:
    """The parameters that change. What a body returns is kept as it is, so its uses are exact."""
    if eqn.primitive.name == "cond":
        return {"branches": tuple(planned(rules, branch, inputs[1:]) for branch in eqn.params["branches"])}
    if eqn.primitive.name == "scan":
        key, carry = "jaxpr", compat.scan_carry(eqn)
    else:
        key, inputs = "body_jaxpr", inputs[eqn.params["cond_nconsts"] :]
        carry = range(eqn.params["body_nconsts"], len(inputs))
    return {key: planned(rules, eqn.params[key], _loop_inputs(rules, eqn.params[key], inputs, carry))}


def _product(rules: Rules, eqn: Equation, inputs: tuple[Origin, ...], use: Use) -> tuple[Request | None, Use]:
    name = eqn.primitive.name
    if name not in rules.low or not all(is_castable(var.aval) for var in (*eqn.invars[:2], *eqn.outvars)):
        return None, EXACT
    request = request_of(rules, eqn, *inputs[:2])
    may_route = not request and rules.level != "O2" and name not in rules.forced
    if may_route and math.isfinite(use.selected_along) and use.selected_along <= contracted_size(eqn):
        request = Request.ROUTER
    return request, EXACT if request and request.keeps_operands else _ROUNDED


def _our_op(rules: Rules, eqn: Equation, use: Use) -> list[Use]:
    call = eqn.params["call"]
    if call.op.multiplies:
        rounds = rules.rounds_operands_of(call.op)
        return [_ROUNDED if rounds and call.op.rounds(name) else EXACT for name in call.names]
    if call.op.reads_exactly:
        return [EXACT] * len(call.names)
    # Elementwise ops between two products are no reason to leave 16 bits.
    return [use if use.only_feeds_products else EXACT._replace(selected_along=use.selected_along)] * len(
        call.names
    )


def _step(eqn: Equation, use: Use) -> Use:
    name, first = eqn.primitive.name, eqn.invars[0].aval
    if name in lists.MOVES or name in _JOINS:
        return use
    if name in lists.ELEMENTWISE or name == "convert_element_type":
        return EXACT._replace(selected_along=use.selected_along)
    if name in lists.SELECTIONS:
        params = eqn.params
        axes = params.get(
            "axes", [params.get("dimension", params.get("axis", params.get("reduction_dimension", -1)))]
        )
        return EXACT._replace(selected_along=static_size([first.shape[axis] for axis in axes]))
    return EXACT


def _planned_equation(
    rules: Rules, eqn: Equation, inputs: tuple[Origin, ...], uses: tuple[Use, ...]
) -> Equation:
    name, request = eqn.primitive.name, None
    params = _Planned(eqn.params)
    use = uses[0] if len(uses) == 1 else EXACT if not uses else _joined(uses)
    reads: Sequence[Use]
    if not eqn.invars and name not in (*_TRANSPARENT, "scan"):
        reads = ()
    elif name in _TRANSPARENT:
        body, reads = _planned_body(rules, eqn.params[_TRANSPARENT[name]], inputs, uses)
        if region_of(eqn):
            reads = [EXACT._replace(selected_along=read.selected_along) for read in reads]
        else:
            params[_TRANSPARENT[name]] = body
    elif region_of(eqn) and (_multiplies(eqn) or name in ("scan", "while", "cond")):
        reads = [EXACT] * len(inputs)
    elif name in ("scan", "while", "cond"):
        params.update(_control_flow(rules, eqn, inputs))
        reads = [EXACT] * len(inputs)
    elif name in lists.PRODUCTS:
        request, read = _product(rules, eqn, inputs, use)
        reads = [read] * len(inputs)
    else:
        reads = _our_op(rules, eqn, use) if eqn.primitive is op_p else [_step(eqn, use)] * len(inputs)
    params.plan = Plan(inputs, tuple(reads), uses, request)
    return eqn.replace(params=params)


def _joined(uses: Sequence[Use]) -> Use:
    return Use(
        any(use.is_exact for use in uses),
        min(sum(use.products for use in uses), 2),
        min(use.selected_along for use in uses),
    )


def _planned_body(
    rules: Rules, jaxpr: Any, inputs: tuple[Origin, ...], uses: tuple[Use, ...]
) -> tuple[Any, list[Use]]:
    """Also gives the uses of its inputs."""

    def compute() -> tuple[Any, list[Use]]:
        body, origins = opened(jaxpr), _origins(rules, jaxpr, inputs)
        known: dict[Var, Use] = {}

        def note(variables: Sequence[Var], reads: Sequence[Use]) -> None:
            for var, read in zip(variables, reads, strict=True):
                if not isinstance(var, Literal):
                    known[var] = _joined([known[var], read]) if var in known else read

        note(body.outvars, uses)
        equations = []
        for eqn in reversed(body.eqns):
            results = tuple(known.get(var, Use()) for var in eqn.outvars)
            equations.append(_planned_equation(rules.at(eqn), eqn, _read(origins, eqn.invars), results))
            note(eqn.invars, plan_of(equations[-1]).reads)
        return jaxprs.with_equations(jaxpr, equations[::-1], always=True), [
            known.get(var, Use()) for var in body.invars
        ]

    return _once(jaxpr, (rules, inputs, uses), compute)


def planned(rules: Rules, jaxpr: Any, inputs: Sequence[Origin], uses: Sequence[Use] = ()) -> Any:
    """A copy of the jaxpr whose equations have plans. Results that `uses` doesn't cover are read exactly."""
    padding = (EXACT,) * (len(opened(jaxpr).outvars) - len(uses))
    return _planned_body(rules, jaxpr, tuple(inputs), (*uses, *padding))[0]
