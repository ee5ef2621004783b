"""Finds where an inf or a NaN starts in float32, which no choice of precision can fix."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.diagnose.causes import in_order_of_time, steps_of
from jaxops.diagnose.lanes import is_continuous
from jaxops.diagnose.pieces import Pieces
from jaxops.diagnose.records import NOT_A_NUMBER, TOO_LARGE
from jaxops.diagnose.report import OwnFault
from jaxops.diagnose.sites import CallContext, Sites
from jaxops.diagnose.steps import Atom, Constant, Step, Watch, nested
from jaxops.diagnose.subject import PureFunction
from jaxops.diagnose.switched import Switched
from jaxops.ir.jaxprs import Equation


def _state(array: Any) -> float:
    if not is_continuous(array.dtype):
        return 0
    return NOT_A_NUMBER if jnp.isnan(array).any() else TOO_LARGE if jnp.isinf(array).any() else 0


class _Watched(Switched):
    """With a watch on the result of every step."""

    def begin(self) -> None:
        self.made: dict[Atom, tuple[CallContext, Sequence[Atom]]] = {}

    def primitive(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        self._context = context
        return super().primitive(eqn, inputs, context)

    def bind(self, eqn: Equation, inputs: Sequence[Atom], params: Any = None) -> tuple[int, ...]:
        outputs = super().bind(eqn, inputs, params)
        for value, var in zip(outputs, eqn.outvars, strict=True):
            if is_continuous(getattr(var.aval, "dtype", None)):
                self.made[value] = self._context, inputs
                self.steps.append(Step(Watch(None), (value,), self.new(1)))
        return outputs


def own_fault(subject: PureFunction, sites: Sites) -> OwnFault:
    program = _Watched(subject.gradient(), sites, ())
    results, records = Pieces(program).run([np.float32(1), *subject.arrays])
    watches = [step for step in nested(program.steps) if isinstance(step.op, Watch)]
    places = {step.inputs[0]: place for place, step in enumerate(watches) if step.op == Watch(None)}
    given = program.consts | dict(zip(program.inputs[1:], subject.arrays, strict=True))
    states: dict[Any, float] = {value: records.trouble[place] for value, place in places.items()}
    states |= {
        value: _state(array)
        for value, array in given.items()
        if hasattr(array, "shape") and not program.has_refs
    }

    # Only what leads to the results counts. Other values may be infinite on purpose.
    graph = program.graph
    spoilt = [
        value
        for value, x in zip(program.outputs, results, strict=True)
        if isinstance(value, int) and _state(x)
    ]
    spoilt = spoilt[:1] if _state(results[0]) else spoilt
    trail = graph.reached(spoilt, lambda value: states.get(value, TOO_LARGE) >= TOO_LARGE, backwards=True)
    names = dict(zip(program.inputs[1:], subject.names, strict=True))
    arguments = sorted((value for value in trail if value in names), key=lambda value: -states.get(value, 0))
    if arguments and states.get(arguments[0]) == NOT_A_NUMBER:
        return OwnFault(f"the argument {names[arguments[0]]} holds NaN")

    def is_given(atom: Atom) -> bool:
        """Whether it was never computed from finite values, as a mask's -inf isn't."""
        return bool(_state(atom.array)) if isinstance(atom, Constant) else atom in trail

    made = [value for value in places if value in trail]
    loops = [program.made[value][0].loops for value in made]
    made = [made[i] for i in in_order_of_time(loops, [records.step[places[value]] for value in made])]
    # In a loop, a step's input is spoilt too by the next time round.
    starts = (
        value
        for value in made
        if not any(is_given(x) and (x in states or isinstance(x, Constant)) for x in program.made[value][1])
    )
    first_nan = next((value for value in made if states[value] == NOT_A_NUMBER), None)
    start = next(starts, None)
    if start is None or (first_nan is not None and made.index(first_nan) < made.index(start)):
        if arguments and first_nan is None:
            return OwnFault(f"the argument {names[arguments[0]]} holds inf")
        start = first_nan if first_nan is not None else next(iter(made), None)
    if start is None:
        return OwnFault("the loss or a gradient is inf or NaN")
    context, gives = program.made[start][0], "NaN" if states[start] == NOT_A_NUMBER else "inf"
    site, after = sites.of(context), "".join(f", after an inf in {names[each]}" for each in arguments[:1])
    return OwnFault(
        f"{graph.makers[start]} gives {gives}{after}",
        "forward" if _state(results[0]) else "backward",
        site.source,
        site.scope,
        steps_of(records.step[places[start]], context.loops),
    )
