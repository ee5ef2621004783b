"""`x @ w`, then `+ bias` and an activation if they follow."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern, rounds_result
from jaxops.fusion.patterns.linear.activations import (
    FUNCTIONS,
    Activation,
    Activations,
    activated_dtype,
    why_lookalike,
)
from jaxops.fusion.patterns.linear.dense import Biased, Dense, is_layer, layers_at, why_unsupported
from jaxops.fusion.sites import is_of_experts
from jaxops.ir.axes import Layout
from jaxops.ir.graph import Graph, is_rounding
from jaxops.ir.jaxprs import Equation, Var, variables
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.rule import Linear


def layer_of(
    autocast: Autocast, dense: Dense, activation: str | None = None, transpose_x: bool = False
) -> Layer:
    dtype = autocast.dtype("dot_general") if autocast.casts else dense.matmul.operand_dtype
    precision = dense.product.params["precision"] or lax.Precision.DEFAULT
    layer = make_layer(
        dtype, precision, activation, transpose_x, dense.matmul.transpose_w, autocast.recipe(dense.product)
    )
    return dataclasses.replace(layer, may_round=rounds_result(autocast, dense.product, dtype))


def result_dtype(autocast: Autocast, dense: Biased, bias: str, activation: str | None = None) -> np.dtype:
    """`bias` is the operand's name, if the layer has one."""
    if not autocast.casts:
        return dense.steps[-1].outvars[0].aval.dtype
    dtype = FLOAT32 if dense.is_widened else autocast.product_result(dense.product)
    if activation:
        return activated_dtype(autocast, activation, dtype)
    # What looks like a bias may be a mask of -1e9, or the residual stream of a batch of one.
    return dtype if dense.bias is None else autocast.dtype("add", dtype, bias)


def _run(
    dense: Dense, activation: str | None, cast: Equation | None, autocast: Autocast, operands: Arrays
) -> Arrays:
    matmul = dense.matmul
    rows, columns = Layout((*matmul.row_dims, matmul.depth)), Layout((matmul.depth, *matmul.row_dims))
    transpose_x = rows.axes != matmul.x.layout.axes == columns.axes
    op = Linear(
        layer=layer_of(autocast, dense, activation, transpose_x),
        out_dtype=cast.params["new_dtype"] if cast else result_dtype(autocast, dense, "bias", activation),
        out_dtype_is_explicit=bool(cast),
    )
    arrays = {
        "x": matmul.x.arranged(operands["x"], columns if transpose_x else rows),
        **dense.flattened(operands),
    }
    return {"out": dense.arranged(autocast.apply(op, arrays)["out"])}


def _match(dense: Dense, activation: Activation | None = None, cast: Equation | None = None) -> Match:
    steps = (*dense.steps, *(activation.steps if activation else ()), *filter(None, [cast]))
    name = activation.name if activation else None
    return Match(
        steps=steps,
        operands={"x": dense.matmul.x.var, **dense.parameters()},
        results={"out": steps[-1].outvars[0]},
        run=functools.partial(_run, dense, name, cast),
        is_optional=bool(cast or (activation and activation.is_inner)),
        activation=name,
        bias=dense.bias is not None,
    )


def _whole_layers(graph: Graph, var: Var) -> Iterator[Dense]:
    return (dense for dense in layers_at(graph, var) if not dense.layout.is_sliced)


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    name, out, cast = end.primitive.name, end.outvars[0], end if is_rounding(end) else None
    for activation in graph.analysis(Activations).ending_at(end.invars[0] if cast else out):
        for dense in _whole_layers(graph, activation.z):
            if not cast or (dense.is_widened and out.aval.dtype == dense.product.outvars[0].aval.dtype):
                yield _match(dense, activation, cast)
        is_apart = not cast and not is_layer(graph, activation.z)
        if is_apart and (step := graph.step_after(functools.partial(is_layer, graph), activation.z)):
            yield Miss(step, f"{step.primitive.name} lies between the layer and its {activation.name}")
    if name in ("add", "dot_general"):
        yield from map(_match, _whole_layers(graph, out))
    if name == "dot_general" and not is_of_experts(end) and not is_layer(graph, out):
        yield Miss(end, why_unsupported(end) or "the op would have to merge a sharded axis with another")
    if (why := why_lookalike(graph, end)) and any(is_layer(graph, var) for var in variables(end.invars)):
        yield Miss(end, why)


PATTERN = Pattern("linear", _find, FUNCTIONS)
