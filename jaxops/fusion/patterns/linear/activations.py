"""Recognises activations, by comparing their formulas with those of the installed JAX's own."""

import collections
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

from jaxops.base.dtypes import FLOAT16, FLOAT32
from jaxops.fusion.pattern import Autocast
from jaxops.fusion.patterns.linear import formulas
from jaxops.fusion.patterns.linear.formulas import Formula
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var, is_castable, opened, variables

# What a pattern that has an activation must look into.
FUNCTIONS = (jax.nn.relu,)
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
_MAX_RESULTS, _FARTHEST_INPUT = 24, 8
_STEPS = (*formulas.RULES, "integer_pow")
_MAXIMUM = Formula({(0, 1): 1.0}, "max", formulas.Z)


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    z: Var
    steps: tuple[Equation, ...]  # From z to the result, without those that only make constants.
    is_inner: bool  # It is a step of another, as sigmoid is of SiLU.


def activated_dtype(autocast: Autocast, activation: str, dtype: np.dtype) -> np.dtype:
    can_overflow = activation == "squared_relu" and dtype == FLOAT16 and autocast.is_full("square")
    return FLOAT32 if can_overflow or autocast.level == "OD" else dtype


def _of_equation(eqn: Equation, operands: Sequence[Formula]) -> Formula | None:
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    varied = [var.aval for var, operand in zip(eqn.invars, operands, strict=True) if operand.value is None]
    if not is_castable(out):
        return None
    if any((aval.shape, aval.dtype) != (out.shape, out.dtype) for aval in varied):
        return None
    return (
        formulas.power(operands[0], eqn.params["y"])
        if name == "integer_pow"
        else formulas.RULES[name](*operands)
    )


class _ElementwiseReader:
    """Follows the elementwise functions of a graph's variables."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._functions: dict[Var, dict[Var, Formula]] = {}

    def _formula(self, eqn: Equation, known: dict[Var, Formula]) -> Formula | None:
        if eqn.primitive.name not in _STEPS or any(
            isinstance(var, Literal) and self._graph.number(var) is None for var in eqn.invars
        ):
            return None
        operands: list[Any] = [
            known.get(var) if number is None else formulas.constant(number)
            for var, number in zip(eqn.invars, map(self._graph.number, eqn.invars), strict=True)
        ]
        formula = _of_equation(eqn, operands) if all(operands) else None
        if formula and formula.value is None and (rule := self._graph.rule_around(eqn)):
            if rule.function is not jax.nn.relu:
                return None
            return dataclasses.replace(formula, function="relu") if eqn.primitive.name == "max" else formula
        return formula

    def functions_of(self, z: Var) -> dict[Var, Formula]:
        """The variables that are elementwise functions of `z` alone, each after those that it needs."""
        if z not in self._functions:
            known, queue = {z: formulas.Z}, [z]
            users = (eqn for var in queue for eqn in self._graph.users(var))
            while len(known) < _MAX_RESULTS and (eqn := next(users, None)):
                if known.keys().isdisjoint(eqn.outvars) and (formula := self._formula(eqn, known)):
                    known[eqn.outvars[0]] = formula
                    queue.append(eqn.outvars[0])
            self._functions[z] = known
        return self._functions[z]


def _of_function(jaxpr: Any) -> Formula | None:
    """Of a jaxpr with one input and one output."""
    body = opened(jaxpr)
    graph = Graph(jaxpr, FUNCTIONS)
    results = variables(graph.results)
    return _ElementwiseReader(graph).functions_of(body.invars[0]).get(results[0]) if results else None


@functools.cache
def _templates(dtype: np.dtype) -> list[tuple[str, Formula]]:
    """One list for each dtype, since a program's constants are rounded to it."""
    z = jax.ShapeDtypeStruct((), dtype)
    found = [(name, _of_function(jax.make_jaxpr(f)(z))) for name, each in _SPELLINGS.items() for f in each]
    return [(name, formula) for name, formula in found if formula]


def _name(formula: Formula, dtype: np.dtype) -> str | None:
    return next((name for name, other in _templates(dtype) if formula.matches(other)), None)


class Activations(_ElementwiseReader):
    """The activations of a graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._by_result: dict[Var, list[Activation]] = collections.defaultdict(list)
        self.steps: set[Equation] = set()
        near = [eqn for eqn in graph.equations if eqn.primitive.name in formulas.CALLS]
        inputs: dict[Var, None] = {}
        for _ in range(_FARTHEST_INPUT):
            found = [var for eqn in near for var in variables(eqn.invars) if var not in inputs]
            inputs |= dict.fromkeys(found)
            near = list(filter(None, (graph.maker(var, *_STEPS) for var in found)))
        for z in inputs:
            if is_castable(z.aval) and z not in graph.constants:
                for activation in self._applied_to(z):
                    self._by_result[activation.steps[-1].outvars[0]].append(activation)
                    self.steps.update(activation.steps)

    def ending_at(self, var: Var) -> Sequence[Activation]:
        return () if isinstance(var, Literal) else self._by_result.get(var, ())

    def starting_at(self, z: Var) -> list[Activation]:
        """The outermost first."""
        return list(self._applied_to(z))[::-1] if is_castable(z.aval) else []

    def product_of(self, factors: Sequence[Var]) -> Activation | None:
        """If the program never multiplies just these. Its steps only make the factors."""
        numbers = list(map(self._graph.number, factors))
        arrays = [var for var, number in zip(factors, numbers, strict=True) if number is None]
        for z in arrays if len(variables(arrays)) == len(arrays) else ():
            known = self.functions_of(z)
            formula: Any = formulas.constant(math.prod(number for number in numbers if number is not None))
            for var in arrays:
                formula = formula and var in known and formulas.RULES["mul"](formula, known[var])
            if formula and formula.function and (name := _name(formula, z.aval.dtype)):
                later = known.keys() - {z}
                steps = self._graph.leading_to(later & set(arrays), later.__contains__)
                return Activation(name, z, tuple(steps), False)
        return None

    def _applied_to(self, z: Var) -> Iterator[Activation]:
        steps: dict[Var, tuple[Any, ...]] = {}
        names = {}
        for out, formula in list(self.functions_of(z).items())[1:]:
            eqn: Equation = self._graph.maker(out)
            steps[out] = (
                *dict.fromkeys(step for var in variables(eqn.invars) for step in steps.get(var, ())),
                eqn,
            )
            if formula.function and (name := _name(formula, z.aval.dtype)):
                names[out] = name
        inner = {step for out in names for step in steps[out][:-1]}
        return (Activation(name, z, steps[out], steps[out][-1] in inner) for out, name in names.items())


def why_lookalike(graph: Graph, eqn: Equation) -> str | None:
    """If the equation has the values of an activation, why it is none."""
    if eqn.primitive.name != "max" and not is_call(eqn, Call.CUSTOM_RULE):
        return None
    inputs, out = variables(eqn.invars), eqn.outvars[0]
    if len(eqn.outvars) != 1 or not inputs or not is_castable(out.aval):
        return None
    if eqn.primitive.name == "max":
        activations = graph.analysis(Activations)
        if eqn not in activations.steps and any(
            activations.functions_of(z).get(out) == _MAXIMUM for z in inputs
        ):
            return "maximum(z, 0) has the slope 0.5 at 0, where jax.nn.relu has 0"
    if is_call(eqn, Call.CUSTOM_RULE) and len(eqn.invars) == 1:
        formula = _of_function(body_of(eqn))
        if formula and (formula == _MAXIMUM or _name(formula, out.aval.dtype)):
            return "the activation has a derivative rule of its own"
    return None
