"""Weights that are made from quantised ones, as by scaling or by merging an adapter, are made at each use."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxops.amp import lists
from jaxops.amp.plan import multiplies
from jaxops.amp.product import product_p
from jaxops.base.packed import QuantizedArray, is_packed, unpacked
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, is_call
from jaxops.ir.jaxprs import Equation, Var, element_count, is_castable, variables
from jaxops.ir.walk import is_or_contains

_CHEAP = (
    lists.ELEMENTWISE
    | lists.MOVES
    | {"concatenate", "convert_element_type", "pad", "reduce_precision", "stack"}
)
# A matmul is of low rank if its result is this many times its operands.
_LOW_RANK = 2


@functools.partial(jax.tree_util.register_dataclass, data_fields=["inputs"], meta_fields=["eqn", "place"])
@dataclasses.dataclass(frozen=True)
class Deferred:
    """One result of an equation that hasn't run."""

    inputs: Sequence[Any]
    eqn: Equation
    place: int


def is_lazy(value: Any) -> bool:
    return isinstance(value, QuantizedArray | Deferred)


def made(value: Any) -> Array:
    if isinstance(value, Deferred):
        with value.eqn.ctx.manager:
            return jaxprs.bind(value.eqn, list(map(made, value.inputs)))[value.place]
    return unpacked(value) if is_packed(value) else value


def deferred(eqn: Equation, inputs: Sequence[Any]) -> list[Deferred]:
    return [Deferred(list(inputs), eqn, place) for place in range(len(eqn.outvars))]


def _has_product(eqn: Equation) -> bool:
    return is_or_contains(eqn, lambda each: multiplies(each) or each.primitive in (product_p, kernel_p))


def makes_a_weight(eqn: Equation, weights: Sequence[Var]) -> bool:
    """Whether it is a cheap step from these operands to something of their size."""
    is_function = is_call(eqn, Call.FUNCTION) and not _has_product(eqn)
    if (
        eqn.effects
        or not (is_function or eqn.primitive.name in _CHEAP)
        or not all(is_castable(var.aval) for var in eqn.outvars)
    ):
        return False
    sizes = [element_count(var) for var in weights]
    least = 0 if eqn.primitive.name in lists.MOVES else min(sizes)
    return least <= sum(map(element_count, eqn.outvars)) <= sum(sizes)


def low_rank_terms(equations: Sequence[Equation], weights: Sequence[Var]) -> set[Equation]:
    """The steps of each `a @ b` that is merged into a weight. Its result would otherwise be saved."""
    reached, makers, found = (
        set(weights),
        {var: eqn for eqn in equations for var in eqn.outvars},
        set[Equation](),
    )

    def steps_to(var: Var, reach: int = 8) -> list[Equation]:
        if not reach or var in reached or (eqn := makers.get(var)) is None or eqn.effects:
            return []
        large = [
            each for each in variables(eqn.invars) if element_count(each) * _LOW_RANK > element_count(var)
        ]
        if not large:
            return [eqn] * (_has_product(eqn) and not is_call(eqn, ~Call.JIT))
        earlier = [steps_to(each, reach - 1) for each in large] if makes_a_weight(eqn, large) else [[]]
        return [eqn, *(step for steps in earlier for step in steps)] if all(earlier) else []

    for eqn in equations:
        if (read := [var for var in variables(eqn.invars) if var in reached]) and makes_a_weight(eqn, read):
            found.update(step for var in variables(eqn.invars) for step in steps_to(var))
            reached.update(eqn.outvars)
    return found


def at_each_pass(eqn: Equation, inputs: Sequence[Any]) -> list[Array]:
    """Runs any equation, so that its backward makes the weights again and doesn't save them."""
    if eqn.effects:
        return jaxprs.bind(eqn, list(map(made, inputs)))
    places = [
        place
        for place, each in enumerate(inputs)
        if isinstance(each, Array) and each.ndim and is_castable(jax.typeof(each))
    ][:1]

    def function(lazy: dict[int, Any], first: dict[int, Array], others: dict[int, Array]) -> list[Array]:
        # Otherwise XLA may make every layer's weights at the start.
        packed = lax.optimization_barrier((lazy, first)) if first else (lazy, first)
        known = dict(enumerate(inputs)) | packed[0] | packed[1] | others
        return jaxprs.bind(eqn, list(map(made, known.values())))

    lazy = {place: each for place, each in enumerate(inputs) if is_lazy(each)}
    others = {
        place: each for place, each in enumerate(inputs) if isinstance(each, Array) and place not in places
    }
    return jax.checkpoint(function)(lazy, {place: inputs[place] for place in places}, others)
