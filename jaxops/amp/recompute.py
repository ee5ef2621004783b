"""Runs a chain in float32. Its backward recomputes it from its inputs, as they are, and its reductions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxops.amp import lists
from jaxops.amp.calls import Interpret
from jaxops.amp.chains import Chain
from jaxops.amp.rectified import results_that_show
from jaxops.amp.requests import static_size
from jaxops.amp.rules import Rules
from jaxops.amp.values import Role, Value, cast
from jaxops.base import compat
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, rounded_in_float32
from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, body_of, is_call
from jaxops.ir.jaxprs import Equation, Program, Var, live_equations, variables
from jaxops.ir.walk import contains

# After these, an element that equalled a maximum still does.
_KEEP_TIES = lists.MOVES | {"convert_element_type", "max", "min", "select_n"}


def _run(program: Program, known: dict[Var, Array], wanted: Sequence[Var]) -> list[Array]:
    """Computes just the wanted variables, from those that are known."""
    steps = [eqn for eqn in program.eqns if known.keys().isdisjoint(eqn.outvars)]
    part = Program(program.constvars, program.consts, list(known), live_equations(steps, wanted), wanted)
    return jaxprs.evaluate(part, list(known.values()), jaxprs.bind)


def _inlined(jaxpr: Any, *arrays: Array) -> list[Array]:
    """The rules have been applied by now, so softmax's reductions can come out of its call too."""

    def step(eqn: Equation, inputs: list[Array]) -> list[Array]:
        if is_call(eqn, Call.JIT) or (is_call(eqn, Call.CUSTOM_JVP) and _reduces(body_of(eqn))):
            return _inlined(body_of(eqn), *inputs)
        return jaxprs.bind(eqn, inputs)

    return jaxprs.evaluate(jaxpr, arrays, step)


def _reduces(jaxpr: Any) -> bool:
    return contains(jaxpr, lambda eqn: eqn.primitive.name in lists.REDUCTIONS)


def _downstream(equations: Sequence[Equation], sources: Sequence[Var]) -> set[Var]:
    reached = set(sources)
    for eqn in equations:
        if not reached.isdisjoint(variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def _reductions(equations: Sequence[Equation], linear: set[Var]) -> list[Var]:
    """Their results, except around a comparison with a maximum, as in its derivative.

    Elements that are recomputed may differ from it in their last bit, so it is recomputed with them.
    """
    moved: dict[Var, Var] = {}
    compared = []
    for eqn in equations:
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name in ("reduce_max", "reduce_min"):
            moved[eqn.outvars[0]] = eqn.outvars[0]
        elif name in _KEEP_TIES and inputs and (source := next(filter(moved.__contains__, inputs), None)):
            moved[eqn.outvars[0]] = moved[source]
        elif name in lists.COMPARISONS:
            compared += [moved[var] for var in inputs if var in moved]
    unsaved = linear | _downstream(equations, compared)
    return [
        eqn.outvars[0]
        for eqn in equations
        if eqn.primitive.name in lists.REDUCTIONS and eqn.outvars[0] not in unsaved
    ]


def _read(equations: Sequence[Equation], known: Iterable[Var], wanted: Sequence[Var]) -> set[Var]:
    """What computing the wanted variables reads, if these are known."""
    known = set(known)
    steps = live_equations([eqn for eqn in equations if known.isdisjoint(eqn.outvars)], wanted)
    return {var for eqn in steps for var in variables(eqn.invars)}


def _bytes(each: Iterable[Var]) -> float:
    return sum(static_size(var.aval.shape) * var.aval.dtype.itemsize for var in each)


def _decisions(
    equations: Sequence[Equation], inputs: Sequence[Var], saved: list[Var], wanted: Sequence[Var]
) -> list[Var]:
    """Comparisons to save in place of float32 inputs that only they need, as in relu(x + residual)."""
    tests = [eqn.outvars[0] for eqn in equations if eqn.primitive.name in lists.COMPARISONS]
    spared = _read(equations, saved, wanted) - _read(equations, [*saved, *tests], wanted)
    wide = [var for var in inputs if var in spared and var.aval.dtype == FLOAT32]
    reached = _downstream(equations, wide)
    tests = [var for var in tests if var in reached and var not in saved]
    read = _read(equations, [*saved, *tests], wanted)
    tests = [var for var in tests if var in read]
    return tests if _bytes(tests) < _bytes(wide) else []


def _pinned(array: Array) -> Array:
    """XLA may skip a rounding to 16 bits in the forward, which would then differ from the backward."""
    if array.dtype not in (FLOAT16, BFLOAT16):
        return array
    return rounded_in_float32(array.astype(FLOAT32), array.dtype).astype(array.dtype)


def _jvp(
    function: Callable[..., list[Array]],
    copied: Sequence[int],
    primals: Sequence[Array],
    tangents: Sequence[Any],
) -> tuple[list[Array], list[Any]]:
    """`copied` has the places of the results that a product saves in bfloat16. XLA keeps one such copy."""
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
    kept = _reductions(backward, linear)
    decisions = _decisions(backward, inputs, kept, live)
    shown = results_that_show(program, [program.outvars[place] for place in copied], decisions)
    kept += [test for test in decisions if test not in shown]

    def as_inputs(arrays: Sequence[Array]) -> dict[Var, Array]:
        return dict(zip(inputs, map(_pinned, arrays), strict=True))

    values = _run(program, as_inputs(primals), [*program.outvars[:count], *kept])
    results, saved = values[:count], values[count:]
    copies = [cast(results[program.outvars.index(var)], BFLOAT16) for var in shown.values()]

    @jax.checkpoint
    def recomputed(
        arrays: Sequence[Array], saved: list[Array], copies: list[Array], tangents: list[Array]
    ) -> list[Array]:
        known = as_inputs(arrays) | dict(zip([*kept, *input_tangents], [*saved, *tangents], strict=True))
        return _run(program, known | {test: x > 0 for test, x in zip(shown, copies, strict=True)}, live)

    computed = dict(zip(live, recomputed(primals, saved, copies, list(varied.values())), strict=True))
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
    # float16 rounds small numbers to 0, and a scan would stack each copy.
    shares_copies = rules.half == BFLOAT16 and not rules.is_in_loop
    copied = [place for place, is_read in enumerate(chain.is_multiplied) if is_read and shares_copies]
    with_rule = jax.custom_jvp(function)
    with_rule.defjvp(functools.partial(_jvp, function, copied), symbolic_zeros=True)
    return with_rule(*arrays)


def run_chain(interpret: Interpret, rules: Rules, eqn: Equation, values: Sequence[Value]) -> list[Value]:
    roles, arrays = tuple(value.role for value in values), [value.array for value in values]
    return [Value(result) for result in jaxops_chain(interpret, rules, eqn.params["chain"], roles, *arrays)]
