"""`(activation(x @ w_gate) * (x @ w_up)) @ w_down`, each product with or without a bias."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jaxops.backends.stage import Arrays
from jaxops.fusion.graph import Graph
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.gated.pattern import Gating, gatings
from jaxops.fusion.patterns.linear.activations import FUNCTIONS
from jaxops.fusion.patterns.linear.dense import Dense, dense_layers, merged
from jaxops.fusion.patterns.linear.pattern import layer_of, result_dtype
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ops.gated.mlp_rule import GatedMlp


def _run(
    activation: str, gate: Dense, up: Dense, down: Dense, autocast: Autocast, operands: Arrays
) -> Arrays:
    op = GatedMlp(
        activation=activation,
        gate=layer_of(autocast, gate),
        up=layer_of(autocast, up),
        down=layer_of(autocast, down),
        rounds_dx_terms=autocast.is_activation("x"),
        out_dtype=result_dtype(autocast, down, "bias_down"),
    )
    # Whatever moves the rows of the projections can move those of x instead.
    x = merged(operands["x"], gate.x_axes)
    arrays = {"x": merged(dataclasses.replace(gate.layout, features=x.shape[-1:]).arranged(x), down.x_axes)}
    for dense, suffix in ((gate, "_gate"), (up, "_up"), (down, "_down")):
        arrays |= dense.flattened(operands, suffix)
    return {"out": down.layout.arranged(autocast.apply(op, arrays)["out"])}


def _match(gating: Gating, gate: Dense, up: Dense, down: Dense) -> Match:
    return Match(
        steps=(*gate.steps, *up.steps, *gating.steps, *down.steps),
        operands={"x": gate.x} | gate.parameters("_gate") | up.parameters("_up") | down.parameters("_down"),
        results={"out": down.steps[-1].outvars[0]},
        run=functools.partial(_run, gating.activation.name, gate, up, down),
        absorbs=("gated",),
        is_optional=len(down.steps) > 1,
        activation=gating.activation.name,
        bias=any(dense.bias is not None for dense in (gate, up, down)),
    )


def _why_not_one_block(graph: Graph, gate: Dense, up: Dense, down: Dense) -> str | None:
    if gate.product is up.product:
        return "the gate and up come from one matmul"
    if not graph.are_same(gate.x, up.x):
        return "the gate and up projections have different inputs"
    if (gate.x_axes, gate.layout) != (up.x_axes, up.layout):
        return "the gate and up projections arrange their axes differently"
    if down.x_axes != gate.layout.feature_axes or len(down.x_axes) != 1:
        return "the last matmul doesn't sum over the one axis of features"
    if {dense.operand_dtype for dense in (gate, up, down)} != {down.x.aval.dtype}:
        return "the three matmuls differ in dtype"
    return None


def _hidden(graph: Graph, var: Var) -> Iterator[tuple[Gating, Dense, Dense]]:
    """The ways to read `var` as the gating of two layers."""
    layers = graph.analysis(dense_layers)
    for gating in gatings(graph, var):
        if not gating.why_unlike:
            for gate, up in itertools.product(layers.get(gating.activation.z, ()), layers.get(gating.up, ())):
                yield gating, gate, up


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    misses = []
    for down in graph.analysis(dense_layers).get(end.outvars[0], ()):
        hidden = down.product.invars[down.x_side]
        for gating, gate, up in _hidden(graph, hidden):
            if why := _why_not_one_block(graph, gate, up, down):
                misses.append(Miss(gating.product, why))
            else:
                yield _match(gating, gate, up, down)
        if end is down.product and (step := graph.step_after(lambda var: any(_hidden(graph, var)), hidden)):
            misses.append(Miss(step, f"{step.primitive.name} lies between the gating and the last matmul"))
    if end.primitive.name == "dot_general":
        yield from misses


PATTERN = Pattern("gated_mlp", _find, FUNCTIONS)
