"""`activation(gate) * up`"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jaxops.backends.stage import Arrays
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.linear.activations import FUNCTIONS, Activation, Activations, activated_dtype
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ops.gated.rule import Gated


@dataclasses.dataclass(frozen=True)
class Gating:
    activation: Activation
    up: Var
    product: Equation

    @property
    def steps(self) -> tuple[Equation, ...]:
        return *self.activation.steps, self.product

    @property
    def why_unlike(self) -> str | None:
        gate, up, out = (var.aval for var in (self.activation.z, self.up, *self.product.outvars))
        if len({(aval.shape, aval.dtype) for aval in (gate, up, out)}) == 1:
            return None
        return f"it multiplies {gate.dtype}{list(gate.shape)} by {up.dtype}{list(up.shape)}, not by its like"


def gatings(graph: Graph, var: Var) -> Iterator[Gating]:
    product, activations = graph.maker(var, "mul"), graph.analysis(Activations)
    if product is None or not fits_our_ops(var, *product.invars) or activations.ending_at(var):
        return
    for activated, up in itertools.permutations(variables(product.invars), 2):
        for activation in activations.ending_at(activated):
            # z * sigmoid(1.702 * z) is no gating, but an activation that we don't have.
            if up.aval.shape and activation.z not in activations.functions_of(up):
                yield Gating(activation, up, product)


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
                operands={"gate": gating.activation.z, "up": gating.up},
                results={"out": end.outvars[0]},
                run=functools.partial(_run, gating),
                activation=gating.activation.name,
            )


PATTERN = Pattern("gated", _find, FUNCTIONS)
