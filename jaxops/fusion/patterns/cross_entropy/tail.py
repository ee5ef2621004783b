"""The linear steps from a loss's statistics to a scalar: masks, weights, sums and means.

They tell the op each token's share before it runs, which lets it compute the gradients in its forward.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.fusion.patterns.cross_entropy.region import Region
from jaxops.fusion.patterns.cross_entropy.steps import ARGMAX
from jaxops.ir import jaxprs
from jaxops.ir.axes import MOVES
from jaxops.ir.graph import Graph, fits_our_ops
from jaxops.ir.jaxprs import Equation, Var, is_castable, variables

_OF_ANY_OPERANDS = ("add", "concatenate", "neg", "pad", "select_n", "stack", "sub")
_OF_ONE_OPERAND = ("dot_general", "mul")
_OF_THE_FIRST = (
    *MOVES,
    "convert_element_type",
    "div",
    "dynamic_slice",
    "gather",
    "reduce_sum",
    "reshard",
    "rev",
)

# Has a say in each array that multiplies the statistics or, given True, divides them.
Guard = Callable[[Array, bool], Array]


def unguarded(operand: Array, divides: bool) -> Array:
    return operand


@dataclasses.dataclass(frozen=True)
class Tail:
    scalar: Var
    steps: list[Equation]
    exits: list[Var]  # Those that it starts from.
    operands: list[Var]  # What else it takes. None of them depends on the logits.

    def evaluate(self, arrays: Mapping[Var, Array], guard: Guard) -> Array:
        """In float32, from its exits and operands. In `shard_map` they may vary more than they did."""
        known = dict(arrays)

        def read(eqn: Equation, var: Var) -> Array:
            array = jnp.asarray(var.val if isinstance(var, Literal) else known[var], _evaluated_dtype(var))
            name = eqn.primitive.name
            is_factor = name in (*_OF_ONE_OPERAND, "div") and (
                isinstance(var, Literal) or var in self.operands
            )
            return guard(array, name == "div") if is_factor and is_castable(var.aval) else array

        for eqn in self.steps:
            operands, (out,) = [read(eqn, var) for var in eqn.invars], eqn.outvars
            axes = varying_axes(*operands) | out.aval.manual_axis_type.varying
            operands = [varying_along(operand, axes) for operand in operands]
            dtypes = {key: FLOAT32 for key in ("new_dtype", "preferred_element_type") if key in eqn.params}
            known[out] = (
                operands[0] if eqn.primitive.name == "pvary" else jaxprs.bind(eqn, operands, **dtypes)[0]
            )
        return known[self.scalar]


def _evaluated_dtype(var: Var) -> np.dtype:
    return FLOAT32 if is_castable(var.aval) else var.aval.dtype


def _is_linear(graph: Graph, region: Region, eqn: Equation, varied: list[int]) -> bool:
    name, out = eqn.primitive.name, eqn.outvars[0]
    if graph.why_kept(eqn) or graph.rule_around(eqn) or not fits_our_ops(out):
        return False
    if name == "convert_element_type" and out.aval.dtype not in (FLOAT32, *region.reader.dtypes):
        return False
    if name in _OF_THE_FIRST:
        return varied == [0]
    return name in _OF_ANY_OPERANDS or (name in _OF_ONE_OPERAND and len(varied) == 1)


def _ancestors(steps: list[Equation], ends: list[Var]) -> set[Var]:
    found = set(variables(ends))
    for eqn in reversed(steps):
        if not found.isdisjoint(eqn.outvars):
            found.update(variables(eqn.invars))
    return found


def tail_of(graph: Graph, region: Region) -> Tail | None:
    """To the earliest scalar with the most sums in it. The loss is likeliest to lead to the first result."""

    def sums_in(var: Var, *earlier: frozenset[Var]) -> frozenset[Var]:
        return frozenset().union(*earlier) or frozenset([var] if var.aval.size == 1 else [])

    # Of each variable that is linear in the statistics: the first scalars on its way.
    linear = {var: sums_in(var) for var, value in region.exits.items() if ARGMAX not in value.terms}
    dependent, visited, inside = set(region.exits), [], set(region.steps)
    for eqn in graph.following(region.exits, lambda var: var in dependent):
        if eqn in inside:
            continue
        varied = [i for i, var in enumerate(eqn.invars) if not isinstance(var, Literal) and var in dependent]
        sources = [eqn.invars[i] for i in varied]
        if all(var in linear for var in sources) and _is_linear(graph, region, eqn, varied):
            linear[eqn.outvars[0]] = sums_in(eqn.outvars[0], *(linear[var] for var in sources))
        dependent.update(eqn.outvars)
        visited.append(eqn)

    for_first_result = _ancestors(visited, graph.results[:1])
    scalars = [var for var in linear if var.aval.size == 1]
    if not scalars:
        return None
    scalar = max(scalars, key=lambda var: (var in for_first_result, len(linear[var])))
    needed = _ancestors(visited, [scalar])
    steps = [eqn for eqn in visited if not needed.isdisjoint(eqn.outvars)]
    operands = dict.fromkeys(var for eqn in steps for var in variables(eqn.invars) if var not in dependent)
    return Tail(scalar, steps, [var for var in region.exits if var in needed], list(operands))


def needed_beside(graph: Graph, region: Region, tail: Tail) -> list[Var]:
    """The exits that the program still needs, once it has the scalar."""
    replaced, needed = {*region.steps, *tail.steps}, set[Var]()

    def is_needed(var: Var) -> bool:
        users = graph.users(var)
        return var is not tail.scalar and (
            var in graph.outputs or any(user not in replaced or user.outvars[0] in needed for user in users)
        )

    for eqn in reversed(tail.steps):
        needed.update(filter(is_needed, eqn.outvars))
    return list(filter(is_needed, region.exits))
