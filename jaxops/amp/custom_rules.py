"""Autocast through `custom_jvp` and `custom_vjp`, keeping their rules.

A rule is traced as JAX would trace it for the original dtypes, and then autocast like any other function.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import linear_util
from jax.interpreters import ad

from jaxops.amp.calls import Interpret, is_left_alone
from jaxops.amp.equations import unchanged
from jaxops.amp.plan import plan_of, planned
from jaxops.amp.requests import Origin
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value
from jaxops.base import compat
from jaxops.ir import jaxprs
from jaxops.ir.calls import body_of
from jaxops.ir.jaxprs import Equation


class _CustomCall:
    """One call of a function with a custom rule."""

    def __init__(self, interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> None:
        self.interpret, self.rules, self.eqn = interpret, rules, eqn
        self.plan = plan_of(eqn)
        self.roles = [value.role for value in values]
        self.avals = [var.aval for var in eqn.invars]
        self.in_types = [value.aval for value in values]
        # Set when the function, or its rule, is traced.
        self.out_roles: list[Role] = []
        self._out_types: list[Any] | None = None

    def primal(self, *arrays: Any) -> list[Any]:
        results = self.interpret(self.rules, body_of(self.eqn), self.values(arrays))
        self.out_roles = [result.role for result in results]
        self._out_types = [result.aval for result in results]
        return [result.array for result in results]

    def values(self, arrays: Sequence[Any]) -> list[Value]:
        return list(map(Value, arrays, self.roles))

    def out_types(self, arrays: Sequence[Any]) -> list[Any]:
        """A rule's outputs must have the function's dtypes. Under jit, it has been traced already."""
        if self._out_types is None:
            return jax.make_jaxpr(lambda *inputs: self.primal(*inputs))(*map(jax.typeof, arrays)).out_avals
        return self._out_types

    def original(self, arrays: Sequence[Any], perturbed: Sequence[int]) -> Callable[..., list[Any]]:
        """The call as it was traced, as a function of its perturbed operands."""
        changes = {}
        if (rule := self.eqn.params.get("bwd")) is not None:
            at_own_lines = compat.own_tracebacks()(lambda *inputs: rule.call_wrapped(*inputs))
            changes["bwd"] = linear_util.wrap_init(at_own_lines, debug_info=rule.debug_info)

        def function(*varied: Any) -> list[Any]:
            replaced = dict(zip(perturbed, varied, strict=True))
            operands = [replaced.get(i, array) for i, array in enumerate(arrays)]
            return jaxprs.bind(self.eqn, operands, **changes)

        return function

    def run(
        self,
        function: Callable[..., Any],
        avals: Sequence[Any],
        values: Sequence[Value],
        backward: bool = False,
    ) -> tuple[Any, Any, Any]:
        """Traces `function` for `avals` and runs it on `values`. Also gives the traced types and tree."""
        with compat.inspectable_calls(), compat.own_tracebacks():
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
        jaxpr = jaxprs.with_equations(jaxpr, [jaxprs.called_from(eqn, self.eqn) for eqn in jaxpr.eqns])
        rules = dataclasses.replace(self.rules, backward=True) if backward else self.rules
        # A forward rule starts with the call's own inputs and results.
        origins, uses = ((), ()) if backward else (self.plan.origins, self.plan.uses)
        origins += (Origin(),) * (len(values) - len(origins))
        return (
            self.interpret(rules, planned(rules, jaxpr, origins, uses), values),
            jaxpr.out_avals,
            jax.tree.structure(shapes),
        )


def _is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def custom_jvp(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    if is_left_alone(body_of(eqn).jaxpr):
        return unchanged(eqn, values)
    call = _CustomCall(interpret, rules, eqn, values)
    function = jax.custom_jvp(call.primal)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        perturbed = [i for i, tangent in enumerate(tangents) if _is_perturbed(tangent)]

        def jvp(*arrays: Any) -> Any:
            varied = [arrays[i] for i in perturbed]
            return jax.jvp(
                call.original(arrays[: len(primals)], perturbed), varied, list(arrays[len(primals) :])
            )

        avals = call.avals + [call.avals[i] for i in perturbed]
        inputs = call.values(primals) + [Value(tangents[i], call.roles[i]) for i in perturbed]
        types = call.out_types(primals)
        results = [
            value.like(aval) for value, aval in zip(call.run(jvp, avals, inputs)[0], types * 2, strict=True)
        ]
        return results[: len(types)], results[len(types) :]

    function.defjvp(rule, symbolic_zeros=True)
    return list(map(Value, function(*(value.array for value in values)), call.out_roles))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Saved:
    perturbed: list[int]
    pullback: Any  # Its tree structure.
    avals: list[Any]
    roles: list[Role]


def custom_vjp(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    call = _CustomCall(interpret, rules, eqn, values)
    function = jax.custom_vjp(call.primal)
    count = len(eqn.outvars)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        arrays = [primal.value for primal in primals]
        perturbed = [
            i
            for i, primal in enumerate(primals)
            if primal.perturbed and jax.dtypes.issubdtype(call.avals[i].dtype, np.inexact)
        ]

        def vjp(*arrays: Any) -> Any:
            return jax.vjp(call.original(arrays, perturbed), *(arrays[i] for i in perturbed))

        results, avals, tree = call.run(vjp, call.avals, call.values(arrays))
        outputs = [
            value.like(aval) for value, aval in zip(results[:count], call.out_types(arrays), strict=True)
        ]
        saved = _Saved(
            perturbed, tree.children()[1], avals[count:], [value.role for value in results[count:]]
        )
        return outputs, (saved, [value.array for value in results[count:]])

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        saved, arrays = residuals
        given = [i for i, cotangent in enumerate(cotangents) if _is_perturbed(cotangent)]

        def pull_back(*inputs: Any) -> Any:
            known = dict(zip(given, inputs[len(arrays) :], strict=True))
            full = [known[i] if i in known else _zeros(var.aval) for i, var in enumerate(eqn.outvars)]
            return jax.tree.unflatten(saved.pullback, inputs[: len(arrays)])(full)

        avals = saved.avals + [eqn.outvars[i].aval for i in given]
        inputs = [*map(Value, arrays, saved.roles), *(Value(cotangents[i]) for i in given)]
        results = call.run(pull_back, avals, inputs, backward=True)[0]
        gradients = {
            i: result.like(call.in_types[i]) for i, result in zip(saved.perturbed, results, strict=True)
        }
        return tuple(gradients.get(i) for i in range(len(call.avals)))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return list(map(Value, function(*(value.array for value in values)), call.out_roles))


def _zeros(aval: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(aval.to_tangent_aval()))
