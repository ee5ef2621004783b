"""Turns a jaxpr into steps, and notes what each value is made from."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxops.amp import lists
from jaxops.diagnose.graph import StepGraph
from jaxops.diagnose.sites import CallContext
from jaxops.diagnose.steps import Atom, Bind, Constant, Step, widened
from jaxops.ir.calls import Call, body_of, is_call, trips
from jaxops.ir.jaxprs import Equation, Program, opened
from jaxops.ir.walk import fold


def _work(eqn: Equation, inner: list[float]) -> float:
    """How many elements it computes. A `while` may compute any number."""
    repeats = math.inf if is_call(eqn, Call.WHILE) else trips(eqn)
    return sum(getattr(var.aval, "size", 0) for var in eqn.outvars) + sum(
        repeats * (1 + each) for each in inner
    )


class Unfolded:
    """The program as it is. Its subclasses change what a primitive becomes, and look into loops."""

    widens = False

    def __init__(self, program: Program) -> None:
        self.graph, self.steps = StepGraph(), list[Step]()
        self.consts: dict[int, Any] = {}
        self.scanned: set[Atom] = set()  # What a scan of the user's runs over, unless a scan stacked it.
        self.stacked: set[Atom] = set()  # These may hold a copy of one weight for each step.
        self.has_refs, self.work = False, fold(program, _work, math.fsum)
        self._numbers = itertools.count()
        self.inputs = self.new(len(program.invars))
        self.begin()
        self.outputs = tuple(self.inline(program, self.inputs, CallContext()))

    def begin(self) -> None:
        """Called once the inputs have their numbers."""

    def new(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._numbers, count))

    def same(self, source: Atom, result: int) -> None:
        """The result holds the source's values."""
        self.graph.link([source], [result])

    def inline(self, jaxpr: Any, inputs: Sequence[Atom], context: CallContext) -> list[Atom]:
        body = opened(jaxpr)
        consts = self.new(len(body.constvars))
        self.consts.update(zip(consts, getattr(jaxpr, "consts", ()), strict=True))
        known = dict(zip([*body.constvars, *body.invars], [*consts, *inputs], strict=True))
        self.has_refs |= any(isinstance(var.aval, jax.ref.AbstractRef) for var in known)

        def read(var: Any) -> Atom:
            if not isinstance(var, Literal):
                return known[var]
            aval: Any = var.aval
            dtype = widened(aval.dtype) if self.widens else aval.dtype
            return Constant(np.asarray(var.val).astype(dtype).tobytes(), dtype, aval.shape)

        for eqn in body.eqns:
            results = self.equation(eqn, [read(var) for var in eqn.invars], context.at(eqn))
            known.update(zip(eqn.outvars, results, strict=True))
            self.has_refs |= any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.outvars)
        return [read(var) for var in body.outvars]

    def equation(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        params = eqn.params
        if is_call(eqn, Call.JIT):
            context = context.inside(params["name"])
        if params.get("differentiated") and params["prevent_cse"]:  # Or XLA would undo the recomputation.
            inputs = self._behind_barrier(eqn, inputs)
        if is_call(eqn, Call.DIRECT & ~Call.SHARD_MAP):
            return self.inline(body_of(eqn), inputs, context)
        return self.primitive(eqn, inputs, context)

    def _behind_barrier(self, eqn: Equation, inputs: list[Atom]) -> list[Atom]:
        arrays = (var.aval for var in eqn.invars)
        held = {
            atom: None
            for atom, aval in zip(inputs, arrays, strict=True)
            if isinstance(atom, int) and isinstance(aval, jax.core.ShapedArray)
        }
        after: dict[Atom, int] = dict(zip(held, self.new(len(held)), strict=True))
        barrier = Bind(lax.optimization_barrier_p, (), eqn.ctx, (None,) * len(held), False)
        self.steps.append(Step(barrier, tuple(after), tuple(after.values())))
        for source, result in after.items():
            self.same(source, result)
        return [after.get(atom, atom) for atom in inputs]

    def primitive(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        return self.bind(eqn, inputs)

    def bind(self, eqn: Equation, inputs: Sequence[Atom], params: Any = None) -> tuple[int, ...]:
        """In float32 if it is given parameters for that, and otherwise in its own dtypes."""
        dtypes = [
            var.aval.dtype if isinstance(var.aval, jax.core.ShapedArray) else None for var in eqn.invars
        ]
        if params is not None:
            dtypes = list(map(widened, dtypes))
        op = Bind(
            eqn.primitive, tuple((eqn.params | (params or {})).items()), eqn.ctx, tuple(dtypes), self.widens
        )
        outputs, name = self.new(len(eqn.outvars)), eqn.primitive.name
        self.steps.append(Step(op, tuple(inputs), outputs))
        self.graph.makers.update(dict.fromkeys(outputs, name))
        if name in lists.MOVES or name == "optimization_barrier":
            sources = [inputs[0]] * len(outputs) if name in lists.MOVES else inputs
            for source, result in zip(sources, outputs, strict=True):
                self.same(source, result)
        else:
            self.graph.link(inputs, outputs)
        return outputs
