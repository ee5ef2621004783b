"""`activation(gate) * up`"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jaxops.backends.stage import Arrays
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.linear.activations import FUNCTIONS, Activation, Activations, activated_dtype
from jaxops.ir.graph import Graph, fits_our_ops, is_rounding
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ops.gated.rule import Gated

_MOST_FACTORS = 4  # Those of a GELU, and one more.


@dataclasses.dataclass(frozen=True)
class Gating:
    activation: Activation
    up: Var
    product: Equation
    gate: Var  # The activation's input or, if it is cast back, what that was widened from.
    cast: Equation | None

    @property
    def steps(self) -> tuple[Equation, ...]:
        return *self.activation.steps, *filter(None, [self.cast]), self.product

    @property
    def why_unlike(self) -> str | None:
        gate, up = self.gate.aval.shape, self.up.aval.shape
        return None if gate == up else f"it multiplies the shape {list(gate)} by {list(up)}, not by its like"


def _regrouped(graph: Graph, product: Equation) -> Iterator[Gating]:
    """As in `up * z * sigmoid(z)`, where no step gives the activation."""
    activations, factors, steps = graph.analysis(Activations), [], [product]
    for var in (var for step in steps for var in step.invars):
        inner = graph.maker(var, "mul")
        if (
            inner
            and len(steps) < _MOST_FACTORS - 1
            and var not in graph.constants
            and not activations.ending_at(var)
        ):
            steps.append(inner)
        else:
            factors.append(var)
    out = product.outvars[0].aval
    for place, up in enumerate(factors) if len(factors) > 2 else ():
        found = up not in graph.constants and activations.product_of(factors[:place] + factors[place + 1 :])
        if found and up not in activations.functions_of(found.z) and up.aval.shape == out.shape:
            own = sorted({*found.steps, *steps[1:]}, key=graph.places.__getitem__)
            yield Gating(dataclasses.replace(found, steps=tuple(own)), up, product, found.z, None)


def gatings(graph: Graph, var: Var) -> Iterator[Gating]:
    product, activations = graph.maker(var, "mul"), graph.analysis(Activations)
    if product is None or not fits_our_ops(var, *product.invars) or activations.ending_at(var):
        return
    yield from _regrouped(graph, product)
    for activated, up in itertools.permutations(variables(product.invars), 2):
        cast = eqn if (eqn := graph.maker(activated)) and is_rounding(eqn) else None
        for activation in activations.ending_at(cast.invars[0] if cast else activated):
            gate = graph.unwidened(activation.z) if cast else activation.z
            # z * sigmoid(1.702 * z) is no gating, but an activation that we don't have.
            is_apart = up.aval.shape and activation.z not in activations.functions_of(up) and up is not gate
            if is_apart and gate.aval.dtype == up.aval.dtype == var.aval.dtype:
                yield Gating(activation, up, product, gate, cast)


def _run(gating: Gating, autocast: Autocast, operands: Arrays) -> Arrays:
    name, dtype = gating.activation.name, gating.up.aval.dtype
    if autocast.casts:
        listed = "mul" if autocast.is_low("mul") and not autocast.is_full("gated") else "gated"
        dtype = activated_dtype(autocast, name, autocast.dtype(listed, *operands))
    return autocast.apply(Gated(activation=name, out_dtype=dtype), operands)


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    for gating in gatings(graph, end.outvars[0]):
        if why := gating.why_unlike:
            yield Miss(end, why)
        else:
            yield Match(
                steps=gating.steps,
                operands={"gate": gating.gate, "up": gating.up},
                results={"out": end.outvars[0]},
                run=functools.partial(_run, gating),
                activation=gating.activation.name,
            )


PATTERN = Pattern("gated", _find, FUNCTIONS, ("mul",))
