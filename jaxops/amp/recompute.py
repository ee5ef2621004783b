"""Runs a chain in float32. Its backward saves only its inputs and reductions, and recomputes the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops import compat, jaxprs
from jaxops.amp import lists
from jaxops.amp.calls import Interpret
from jaxops.amp.chains import Chain
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value, cast
from jaxops.dtypes import FLOAT32
from jaxops.jaxprs import Equation, Program, Var, live_equations, variables


def _run(program: Program, known: dict[Var, Array], wanted: Sequence[Var]) -> list[Array]:
    """Computes just the wanted variables, from those that are known."""
    steps = [eqn for eqn in program.eqns if known.keys().isdisjoint(eqn.outvars)]
    part = Program(program.constvars, program.consts, list(known), live_equations(steps, wanted), wanted)
    return jaxprs.evaluate(part, list(known.values()), jaxprs.bind)


def _inlined(jaxpr: Any, *arrays: Array) -> list[Array]:
    """The rules have been applied by now, so softmax's reductions can come out of its call too."""

    def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
        body = jaxprs.body_of(eqn)
        if body is not None and (eqn.primitive.name == "jit" or _reduces(body)):
            return _inlined(body, *inputs)
        return jaxprs.bind(eqn, inputs)

    return jaxprs.evaluate(jaxpr, arrays, step)


def _reduces(jaxpr: Any) -> bool:
    bodies = (body for eqn in jaxpr.eqns if (body := jaxprs.body_of(eqn)) is not None)
    return any(eqn.primitive.name in lists.REDUCTIONS for eqn in jaxpr.eqns) or any(map(_reduces, bodies))


def _downstream(equations: Sequence[Equation], sources: Sequence[Var]) -> set[Var]:
    reached = set(sources)
    for eqn in equations:
        if not reached.isdisjoint(variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def _worth_saving(equations: Sequence[Equation], linear: set[Var]) -> list[Var]:
    """The results of reductions, except around a maximum's derivative.

    That compares the maximum with each element, and recomputed elements may differ in their last bit.
    """
    moved: dict[Var, Var] = {}
    compared = []
    for eqn in equations:
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name in ("reduce_max", "reduce_min"):
            moved[eqn.outvars[0]] = eqn.outvars[0]
        elif name in lists.MOVES and inputs and inputs[0] in moved:
            moved[eqn.outvars[0]] = moved[inputs[0]]
        elif name == "eq":
            compared += [moved[var] for var in inputs if var in moved]
    unsaved = linear | _downstream(equations, compared)
    return [
        eqn.outvars[0]
        for eqn in equations
        if eqn.primitive.name in lists.REDUCTIONS and eqn.outvars[0] not in unsaved
    ]


def _pinned(array: Array) -> Array:
    """XLA may skip a rounding to 16 bits. Then reductions that are saved wouldn't fit the input that is."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize != 2:
        return array
    return lax.reduce_precision(array.astype(FLOAT32), 8, jnp.finfo(array.dtype).nmant).astype(array.dtype)


def _jvp(
    function: Callable[..., list[Array]],
    copies: Sequence[Any],
    primals: Sequence[Array],
    tangents: Sequence[Any],
) -> tuple[list[Array], list[Any]]:
    """`copies` has the dtype to save each input in, or None for its own."""
    varied = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

    def both(primals: Sequence[Array], tangents: dict[int, Array]) -> Any:
        def restricted(some: dict[int, Array]) -> list[Array]:
            return function(*(some.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(restricted, ({i: primals[i] for i in tangents},), (tangents,))

    with compat.inspectable_calls():
        nested = jax.make_jaxpr(both)(primals, varied)
        program = Program.of(jax.make_jaxpr(functools.partial(_inlined, nested))(*primals, *varied.values()))
    inputs, input_tangents = program.invars[: len(primals)], program.invars[len(primals) :]
    count = len(program.outvars) // 2
    linear = _downstream(program.eqns, input_tangents)
    live = [var for var in variables(program.outvars[count:]) if var in linear]

    backward = live_equations(program.eqns, live)
    reductions = _worth_saving(backward, linear)
    stored = [
        array if dtype is None else cast(array, dtype) for array, dtype in zip(primals, copies, strict=True)
    ]

    def as_inputs(arrays: Sequence[Array]) -> dict[Var, Array]:
        pinned = map(_pinned, arrays) if reductions else arrays
        return {var: Value(array).like(var.aval) for var, array in zip(inputs, pinned, strict=True)}

    if any(dtype is not None for dtype in copies):
        results = _run(program, as_inputs(primals), program.outvars[:count])
        saved = _run(program, as_inputs(stored), reductions)
    else:
        values = _run(program, as_inputs(primals), [*program.outvars[:count], *reductions])
        results, saved = values[:count], values[count:]

    @jax.checkpoint
    def recomputed(arrays: list[Array], saved: list[Array], tangents: list[Array]) -> list[Array]:
        known = as_inputs(arrays)
        known |= dict(zip([*reductions, *input_tangents], [*saved, *tangents], strict=True))
        return _run(program, known, live)

    computed = dict(zip(live, recomputed(stored, saved, list(varied.values())), strict=True))
    return results, [
        computed[var]
        if variables([var]) and var in computed
        else SymbolicZero(jax.typeof(result).to_tangent_aval())
        for var, result in zip(program.outvars[count:], results, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def jaxops_chain(
    interpret: Interpret, rules: Rules, chain: Chain, roles: tuple[Role, ...], *arrays: Array
) -> list[Array]:
    def function(*arrays: Array) -> list[Array]:
        results = interpret(rules.inside_chain(), chain.body, list(map(Value, arrays, roles)))
        kept = (result.at_most(var.aval) for result, var in zip(results, chain.body.outvars, strict=True))
        # Cast here, an operand's gradient reaches the backward in 16 bits too.
        return [
            each.to(rules.half) if is_operand else each.array
            for each, is_operand in zip(kept, chain.is_operand, strict=True)
        ]

    if not rules.recomputes:
        return function(*arrays)
    copies = [
        rules.half if has_copy and array.dtype == FLOAT32 else None
        for has_copy, array in zip(chain.has_copy, arrays, strict=True)
    ]
    with_rule = jax.custom_jvp(function)
    with_rule.defjvp(functools.partial(_jvp, function, copies), symbolic_zeros=True)
    return with_rule(*arrays)


def run_chain(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    roles, arrays = tuple(value.role for value in values), [value.array for value in values]
    return [Value(result) for result in jaxops_chain(interpret, rules, eqn.params["chain"], roles, *arrays)]
