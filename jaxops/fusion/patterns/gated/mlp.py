"""`(activation(x @ w_gate) * (x @ w_up)) @ w_down`, each product with or without a bias."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from jaxops.backends.stage import Arrays
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.gated.pattern import Gating, gatings
from jaxops.fusion.patterns.linear.activations import FUNCTIONS
from jaxops.fusion.patterns.linear.dense import Dense, layers_at
from jaxops.fusion.patterns.linear.pattern import layer_of, result_dtype
from jaxops.ir.axes import VIEWS, Layout, after, overlap
from jaxops.ir.graph import Graph, is_rounding
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ops.gated.mlp_rule import GatedMlp

_MOST_STEPS_BETWEEN = 4


@dataclasses.dataclass(frozen=True)
class _Hidden:
    """The gating of two layers, which may be parts of one."""

    gating: Gating
    gate: Dense
    up: Dense
    later: tuple[Equation, ...]  # Views and a cast, on the way to the last product.
    layouts: tuple[Layout, Layout]  # Of the result, by the gate's axes and by those of up.


def _run(hidden: _Hidden, down: Dense, place: int, autocast: Autocast, operands: Arrays) -> Arrays:
    """`place` is that of the features among the hidden layer's dimensions."""
    gate, up = hidden.gate, hidden.up
    op = GatedMlp(
        activation=hidden.gating.activation.name,
        gate=layer_of(autocast, gate),
        up=layer_of(autocast, up),
        down=layer_of(autocast, down),
        rounds_dx_terms=autocast.is_activation("x"),
        out_dtype=result_dtype(autocast, down, "bias_down"),
    )
    # Whatever moves the rows of the projections can move those of x instead.
    rows = gate.matmul.rows(Layout(hidden.layouts[0].without([place]).dims))
    arrays = {"x": gate.matmul.x.arranged(operands["x"], rows)}
    for dense, suffix, layout in zip((gate, up), ("_gate", "_up"), hidden.layouts, strict=True):
        arrays |= dense.flattened(operands, suffix, layout.dims[place])
    return {"out": down.arranged(autocast.apply(op, arrays | down.flattened(operands, "_down"))["out"])}


def _match(hidden: _Hidden, down: Dense, place: int) -> Match:
    gate, up, saves = hidden.gate, hidden.up, collections.defaultdict[Var, tuple[str, ...]](tuple)
    for dense, name in ((gate, "gate"), (up, "up")):
        for step in dense.steps:
            saves[step.outvars[0]] += (name,)
    return Match(
        steps=(*dict.fromkeys(gate.steps + up.steps), *hidden.gating.steps, *hidden.later, *down.steps),
        operands={"x": gate.matmul.x.var}
        | gate.parameters("_gate")
        | up.parameters("_up")
        | down.parameters("_down"),
        results={"out": down.steps[-1].outvars[0]},
        run=functools.partial(_run, hidden, down, place),
        saves=dict(saves),
        absorbs=("gated",),
        is_optional=len(down.steps) > 1,
        activation=hidden.gating.activation.name,
        bias=any(dense.bias is not None for dense in (gate, up, down)),
    )


def _why_not_one_block(graph: Graph, hidden: _Hidden, down: Dense, summed: Sequence[int]) -> str | None:
    gate, up = hidden.gate.matmul, hidden.up.matmul
    if not graph.are_same(gate.x.var, up.x.var):
        return "the gate and up projections have different inputs"
    rows = [layout.without(summed) for layout in hidden.layouts]
    features = hidden.layouts[0].along(summed)
    if (
        len(summed) != 1
        or overlap(rows[0].axes, gate.features)
        or overlap(features, Layout(gate.row_dims).axes)
    ):
        return "the last matmul doesn't sum over the one axis of features"
    if (gate.x.layout, gate.row_dims, rows[0].dims) != (up.x.layout, up.row_dims, rows[1].dims):
        return "the gate and up projections arrange their axes differently"
    dtypes = {each.operand_dtype for each in (gate, up, down.matmul)}
    if dtypes | {each.product.outvars[0].aval.dtype for each in (gate, up)} != {down.matmul.x.dtype}:
        return "the three matmuls differ in dtype"
    return None


def _hidden_at(graph: Graph, var: Var, reach: int = _MOST_STEPS_BETWEEN) -> Iterator[_Hidden]:
    for gating in (each for each in gatings(graph, var) if not each.why_unlike):
        pairs = itertools.product(layers_at(graph, gating.activation.z), layers_at(graph, gating.up))
        yield from (_Hidden(gating, gate, up, (), (gate.layout, up.layout)) for gate, up in pairs)
    if reach and (eqn := graph.maker(var)) and (eqn.primitive.name in VIEWS or is_rounding(eqn)):
        for hidden in _hidden_at(graph, eqn.invars[0], reach - 1):
            first, second = (each if is_rounding(eqn) else after(eqn, each) for each in hidden.layouts)
            if first and second and not first.is_broadcast:
                yield dataclasses.replace(hidden, later=(*hidden.later, eqn), layouts=(first, second))


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    misses = []
    for down in layers_at(graph, end.outvars[0]):
        var = down.product.invars[1 - down.matmul.side]
        summed = down.product.params["dimension_numbers"][0][1 - down.matmul.side]
        for hidden in () if down.layout.is_sliced else _hidden_at(graph, var):
            if why := _why_not_one_block(graph, hidden, down, summed):
                misses.append(Miss(hidden.gating.product, why))
            else:
                yield _match(hidden, down, summed[0])
        is_apart = end is down.product and not any(_hidden_at(graph, var))
        if is_apart and (step := graph.step_after(lambda var: any(_hidden_at(graph, var, 0)), var)):
            misses.append(Miss(step, f"{step.primitive.name} lies between the gating and the last matmul"))
    if end.primitive.name == "dot_general":
        yield from misses


PATTERN = Pattern("gated_mlp", _find, FUNCTIONS, ("add", "dot_general"))
