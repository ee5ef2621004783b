"""Recognises activations, by comparing their formulas with those of the installed JAX's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxops import jaxprs
from jaxops.amp.values import is_castable
from jaxops.fusion import formulas
from jaxops.fusion.custom_rules import own_function
from jaxops.fusion.formulas import Formula
from jaxops.fusion.graph import Graph, Var
from jaxops.jaxprs import Equation

# `jnp.maximum(z, 0)` is no "relu": its slope at 0 is 0.5, which is what moves a layer that starts at zero.
_SPELLINGS: dict[str, list[Callable[[Array], Array]]] = {
    "relu": [jax.nn.relu],
    "squared_relu": [lambda z: jax.nn.relu(z) ** 2, lambda z: jnp.maximum(z, 0) ** 2],
    "sigmoid": [jax.nn.sigmoid, lax.logistic],
    "silu": [jax.nn.silu, lambda z: z * lax.logistic(z)],
    "gelu": [
        functools.partial(jax.nn.gelu, approximate=False),
        lambda z: z * (1 + lax.erf(z / math.sqrt(2))) / 2,
        lambda z: z * (1 + lax.erf(z * math.sqrt(0.5))) / 2,
    ],
    "gelu_tanh": [functools.partial(jax.nn.gelu, approximate=True)],
}
# The longest spelling of an activation has about a dozen results.
_MAX_RESULTS = 24


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    z: Var
    out: Var
    owns_z: bool  # Nothing else uses z.


def _trace(function: Callable[[Array], Array], dtype: np.dtype) -> Any:
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), dtype)).jaxpr


def _of_literal(value: Any) -> Formula | None:
    aval = jax.typeof(value)
    is_number = not aval.shape and (is_castable(aval) or jnp.issubdtype(aval.dtype, jnp.integer))
    return formulas.constant(float(value)) if is_number else None


def _of_jaxpr(jaxpr: Any, inputs: Sequence[Formula | None], may_absorb: Callable[[Equation], bool]) -> Any:
    def step(eqn: Equation, operands: list[Formula | None]) -> list[Formula | None]:
        return [_of_equation(eqn, operands, may_absorb)] * len(eqn.outvars)

    return jaxprs.evaluate(jaxpr, inputs, step, _of_literal, lambda const: None)[0]


def _of_equation(eqn: Equation, operands: Sequence[Any], may_absorb: Callable[[Equation], bool]) -> Any:
    if None in operands or len(eqn.outvars) != 1 or eqn.effects or not may_absorb(eqn):
        return None
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    varied = [var.aval for var, operand in zip(eqn.invars, operands, strict=True) if operand.value is None]
    if not is_castable(out) and name != "pvary":
        return None
    if any((aval.shape, aval.dtype) != (out.shape, out.dtype) for aval in varied):
        return None
    if name == "jit":
        shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
        moves = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        return None if moves else _of_jaxpr(eqn.params["jaxpr"], operands, may_absorb)
    if name == "custom_jvp_call" and own_function(eqn, [jax.nn.relu]):
        inside = _of_jaxpr(eqn.params["call_jaxpr"], operands, may_absorb)
        return inside and dataclasses.replace(inside, function="relu")
    if name == "integer_pow":
        return formulas.power(operands[0], eqn.params["y"])
    result = formulas.RULES[name](*operands) if name in formulas.RULES else None
    if result is None or result.value is None:
        return result
    with np.errstate(over="ignore"):
        return formulas.constant(float(np.asarray(result.value).astype(out.dtype)))


@functools.cache
def _templates(dtype: np.dtype) -> list[tuple[str, Formula]]:
    """One list for each dtype, since a program's constants are rounded to it."""
    traced = [(name, _trace(spelling, dtype)) for name, each in _SPELLINGS.items() for spelling in each]
    found = [(name, _of_jaxpr(jaxpr, [formulas.Z], lambda eqn: True)) for name, jaxpr in traced]
    return [(name, formula) for name, formula in found if formula]


class Activations:
    """The activations of a graph whose intermediate results have no other users."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants: dict[Var, Formula] = {}
        for eqn in graph.equations:
            if formula := self._formula(eqn, {}):
                self._constants[eqn.outvars[0]] = formula
        self.by_output: dict[Var, Activation] = {}
        for z in graph.used:
            if is_castable(z.aval) and z not in self._constants:
                for activation in self._applied_to(z):
                    self.by_output.setdefault(activation.out, activation)

    def _formula(self, eqn: Equation, known: dict[Var, Formula]) -> Formula | None:
        operands = [
            _of_literal(var.val) if isinstance(var, Literal) else known.get(var, self._constants.get(var))
            for var in eqn.invars
        ]
        return _of_equation(eqn, operands, self._graph.may_absorb)

    def functions_of(self, z: Var) -> dict[Var, Formula]:
        """The variables that are elementwise functions of `z` alone, each after those that it needs."""
        known, queue = {z: formulas.Z}, [z]
        for var in queue:
            for eqn in self._graph.users(var):
                is_new = len(known) < _MAX_RESULTS and known.keys().isdisjoint(eqn.outvars)
                if is_new and (formula := self._formula(eqn, known)):
                    known[eqn.outvars[0]] = formula
                    queue.append(eqn.outvars[0])
        return known

    def _applied_to(self, z: Var) -> Iterator[Activation]:
        graph, known = self._graph, self.functions_of(z)
        steps: dict[Var, set[Var]] = {}  # The results on the way from z to each variable.
        for out, formula in list(known.items())[1:]:
            steps[out] = {out}.union(*(steps.get(var, ()) for var in graph.inputs(out)))
            name = next((name for name, other in _templates(z.aval.dtype) if formula.matches(other)), None)
            if name and all(graph.serves_only(var, steps[out]) for var in steps[out] - {out}):
                yield Activation(name, z, out, graph.serves_only(z, steps[out]))
