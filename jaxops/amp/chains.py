"""Groups the connected steps between products into chains, and puts one equation in place of each."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive

from jaxops.amp import lists
from jaxops.amp.calls import is_left_alone
from jaxops.amp.plan import plan_of
from jaxops.amp.regions import region_of
from jaxops.amp.uses import JOINS
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.base.sources import user_line
from jaxops.fusion.order import with_replacements
from jaxops.ir.axes import VIEWS
from jaxops.ir.cache import JaxprCache
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.custom_rules import Unary, own_function
from jaxops.ir.jaxprs import Equation, Program, Var, live_equations, opened, variables
from jaxops.ir.walk import contains

# Only the interpreter sees it. Its parameter is the chain.
chain_p = Primitive("jaxops_chain")

# JAX's functions with a custom rule that a chain may hold. A user's rule may do anything, so it ends one.
_OWN_FUNCTIONS: tuple[Unary, ...] = (jax.nn.relu, jax.nn.softmax, jax.nn.softplus, jax.nn.relu6)
_MOST_GENERATING_STEPS = 24
_recomputable_jits = JaxprCache()


@dataclasses.dataclass(frozen=True)
class Chain:
    """Chains with the same signature are traced once between them."""

    signature: Hashable
    body: Program = dataclasses.field(compare=False)
    # For each result: whether it is an activation that one product reads, and nothing else.
    is_operand: tuple[bool, ...]
    # And whether any product reads it.
    is_multiplied: tuple[bool, ...]


def _identity(eqn: Equation) -> Hashable | None:
    """What it computes, if it can be recomputed at will."""
    name = eqn.primitive.name
    if eqn.effects or region_of(eqn):
        return None
    if not is_call(eqn, Call.FUNCTION):
        return (name, tuple(eqn.params.items())) if name in lists.RECOMPUTABLE else None
    if isinstance(body := body_of(eqn), Program):  # Fusion has work to do in there.
        return None
    if is_call(eqn, Call.CUSTOM_JVP):
        function = own_function(eqn, _OWN_FUNCTIONS)
        return function and (function, _signature(body, map(_identity, body.eqns)))

    def is_recomputable() -> bool:
        return not body.consts and not is_left_alone(opened(body)) and all(map(_identity, body.eqns))

    return (name, tuple(eqn.params.items())) if _recomputable_jits.get(body, None, is_recomputable) else None


def _moves_a_stored_matrix(eqn: Equation) -> bool:
    """Or looks rows up in one."""
    pairs = zip(eqn.invars, plan_of(eqn).origins, strict=True)
    if not any(origin.is_stored and _is_float(var) and var.aval.ndim > 1 for var, origin in pairs):
        return False
    if is_call(eqn, Call.JIT):
        return contains(body_of(eqn), lambda inner: inner.primitive.name in lists.LOOKUPS)
    return eqn.primitive.name in lists.MOVES | lists.LOOKUPS | {"convert_element_type", *JOINS}


def _signature(jaxpr: Any, identities: Iterable[Hashable]) -> Hashable:
    body = opened(jaxpr)
    places = {
        var: place for place, var in enumerate([*body.invars, *(v for eqn in body.eqns for v in eqn.outvars)])
    }

    def atoms(each: Sequence[Var]) -> tuple[Hashable, ...]:
        return tuple(
            (var.aval, np.asarray(var.val).tobytes()) if isinstance(var, Literal) else places[var]
            for var in each
        )

    steps = tuple(
        (identity, atoms(eqn.invars), eqn.ctx, eqn.source_info.name_stack)
        for eqn, identity in zip(body.eqns, identities, strict=True)
    )
    return tuple(var.aval for var in body.invars), steps, atoms(body.outvars)


def _is_view(eqn: Equation) -> bool:
    """Its result takes no less memory than its input, which holds the same values."""
    if eqn.primitive.name != "convert_element_type":
        return eqn.primitive.name in VIEWS
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return new in (old, FLOAT32)


def _is_float(var: Var) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


class _Grouping:
    """A step's level is how often the way to it has left a chain. Neighbours on one level share a chain."""

    def __init__(self, equations: Sequence[Equation], has_packed: bool) -> None:
        # A chain would unpack the whole of a quantised weight, and give what it makes of it as an array.
        self.identities = {
            eqn: None if has_packed and _moves_a_stored_matrix(eqn) else _identity(eqn) for eqn in equations
        }
        # Views and generated arrays, such as masks and one-hots, are cheaper to make again than to save.
        # Each chain that reads one gets the steps that make it.
        self.remade: dict[Var, Equation] = {}
        self._cost: dict[Var, int] = {}  # Of the generated ones.
        self._levels: dict[Var, int] = collections.defaultdict(int)
        self._members: dict[Var, Equation] = {}  # The chain's step that a variable comes from.
        self._roots: dict[Var, Var] = {}
        self._leaders: dict[Hashable, Any] = {}
        self._steps: list[Equation] = []
        last_effect = 0
        for eqn in equations:
            inputs = variables(eqn.invars)
            level = max((self._levels[var] for var in inputs), default=0)
            if not self.identities[eqn]:
                level = max([level, *(self._levels[var] + 1 for var in inputs if var in self._members)])
                if eqn.effects:
                    level = last_effect = max(level, last_effect)
            elif not self._is_remade(eqn, inputs):
                self._add(eqn, inputs, level)
            self._levels.update(dict.fromkeys(eqn.outvars, level))

    def _is_remade(self, eqn: Equation, inputs: Sequence[Var]) -> bool:
        cost = 1 + sum(self._cost.get(var, 0) for var in inputs)
        is_generated = all(
            var in self._cost or not (_is_float(var) or var in self._members) for var in inputs
        )
        if is_generated and cost <= _MOST_GENERATING_STEPS:
            self._cost.update(dict.fromkeys(eqn.outvars, cost))
        elif len(inputs) == 1 and _is_view(eqn):
            self._roots[eqn.outvars[0]] = self._roots.get(inputs[0], inputs[0])
            if inputs[0] in self._members:
                self._members[eqn.outvars[0]] = self._members[inputs[0]]
        else:
            return False
        self.remade.update(dict.fromkeys(eqn.outvars, eqn))
        return True

    def _add(self, eqn: Equation, inputs: Sequence[Var], level: int) -> None:
        self._steps.append(eqn)
        self._members.update(dict.fromkeys(eqn.outvars, eqn))
        for var in (*eqn.outvars, *inputs):
            if var not in self._cost:
                self._leaders[self._leader((level, self._roots.get(var, var)))] = self._leader(eqn)

    def _leader(self, item: Hashable) -> Hashable:
        while (above := self._leaders.setdefault(item, item)) != item:
            self._leaders[item] = self._leaders[above]
            item = above
        return item

    def groups(self) -> Iterable[list[Equation]]:
        groups = collections.defaultdict(list)
        for eqn in self._steps:
            groups[self._leader(eqn)].append(eqn)
        return groups.values()


def _with_remade(steps: Sequence[Equation], remade: dict[Var, Equation]) -> set[Equation]:
    found, queue = set(steps), list(steps)
    for eqn in queue:
        for source in filter(None, map(remade.get, variables(eqn.invars))):
            if source not in found:
                found.add(source)
                queue.append(source)
    return found


def _chain(steps: Sequence[Equation], results: list[Var], grouping: _Grouping) -> Equation:
    made = {var for eqn in steps for var in eqn.outvars}
    inputs = list(dict.fromkeys(var for eqn in steps for var in variables(eqn.invars) if var not in made))
    # The scopes that all the steps share go around the call, so that another layer's chain is equal.
    stacks = [eqn.source_info.name_stack.stack for eqn in steps]
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*stacks, strict=False))))

    def scoped(eqn: Equation, stack: Any) -> Any:
        return eqn.source_info.replace(name_stack=source_info_util.NameStack(stack))

    inner = [
        eqn.replace(source_info=scoped(eqn, stack[shared:])) for eqn, stack in zip(steps, stacks, strict=True)
    ]
    body, last = Program((), (), inputs, inner, results), steps[-1]
    # Equal chains have the first one's lines, so those that may be blamed must be equal too.
    rounding = (eqn for eqn in steps if any(var.aval.dtype in (FLOAT16, BFLOAT16) for var in eqn.outvars))
    lines = tuple(user_line([eqn.source_info.traceback]) for eqn in (*rounding, last))
    signature = _signature(body, map(grouping.identities.get, steps)), lines
    activations = {
        var: use
        for eqn in steps
        for var, use in zip(eqn.outvars, plan_of(eqn).uses, strict=True)
        if use.products and any(each.follows_product for each in plan_of(eqn).origins)
    }
    operands = {var for var, use in activations.items() if use.only_feeds_products and use.products == 1}
    chain = Chain(
        signature,
        body,
        is_operand=tuple(var in operands for var in results),
        is_multiplied=tuple(var in activations for var in results),
    )
    return last.replace(
        primitive=chain_p,
        invars=inputs,
        outvars=results,
        params={"chain": chain},
        source_info=scoped(last, stacks[0][:shared]),
    )


def chained(jaxpr: Any, has_packed: bool = False) -> Program:
    program = Program.of(jaxpr)
    equations = live_equations(program.eqns, program.outvars)
    grouping = _Grouping(equations, has_packed)
    places = {eqn: place for place, eqn in enumerate(equations)}
    groups = [
        (own, sorted(_with_remade(own, grouping.remade), key=places.__getitem__)) for own in grouping.groups()
    ]

    # A variable leaves its chain if the program returns it, or if any step outside that chain reads it.
    grouped = {eqn for own, _ in groups for eqn in own}
    outside = [
        eqn
        for eqn in equations
        if eqn not in grouped and grouping.remade.get(next(iter(eqn.outvars), None)) is not eqn
    ]
    returned = filter(None, map(grouping.remade.get, variables(program.outvars)))
    read = {
        var for eqn in _with_remade([*outside, *returned], grouping.remade) for var in variables(eqn.invars)
    }
    read.update(variables(program.outvars))
    for _, steps in groups:
        made = {var for eqn in steps for var in eqn.outvars}
        read.update(var for eqn in steps for var in variables(eqn.invars) if var not in made)

    replacements = {}
    for own, steps in groups:
        results = [var for eqn in own for var in eqn.outvars if var in read]
        replacements.update(dict.fromkeys(results, _chain(steps, results, grouping)))
    ordered, _ = with_replacements(equations, replacements)
    return dataclasses.replace(program, eqns=live_equations(ordered, program.outvars))
