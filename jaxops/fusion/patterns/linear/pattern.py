"""`x @ w`, then `+ bias` and an activation if they follow."""

import functools
from collections.abc import Iterator

import numpy as np
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.fusion.graph import Graph
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.patterns.linear.activations import (
    FUNCTIONS,
    Activation,
    Activations,
    activated_dtype,
    why_lookalike,
)
from jaxops.fusion.patterns.linear.dense import Dense, dense_layers, merged, why_not_dense
from jaxops.ir.jaxprs import Equation, variables
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.rule import Linear


def layer_of(
    autocast: Autocast, dense: Dense, activation: str | None = None, transpose_x: bool = False
) -> Layer:
    dtype = autocast.dtype("dot_general") if autocast.casts else dense.operand_dtype
    precision = dense.product.params["precision"] or lax.Precision.DEFAULT
    return make_layer(dtype, precision, activation, transpose_x, dense.transpose_w)


def result_dtype(autocast: Autocast, dense: Dense, bias: str, activation: str | None = None) -> np.dtype:
    """`bias` is the operand's name, if the layer has one."""
    if not autocast.casts:
        return dense.product.outvars[0].aval.dtype
    dtype = autocast.product_result(dense.product)
    if activation:
        return activated_dtype(autocast, activation, dtype)
    # What looks like a bias may be a mask of -1e9, or the residual stream of a batch of one.
    return dtype if dense.bias is None else autocast.dtype("add", dtype, bias)


def _run(dense: Dense, activation: str | None, autocast: Autocast, operands: Arrays) -> Arrays:
    count = len(dense.x_axes)
    transpose_x = dense.x_axes == tuple(range(count)) and dense.x.aval.ndim > count
    op = Linear(
        layer=layer_of(autocast, dense, activation, transpose_x),
        out_dtype=result_dtype(autocast, dense, "bias", activation),
    )
    arrays = {"x": merged(operands["x"], dense.x_axes, transpose_x), **dense.flattened(operands)}
    return {"out": dense.layout.arranged(autocast.apply(op, arrays)["out"])}


def _match(dense: Dense, activation: Activation | None = None) -> Match:
    steps, name = (dense.steps + activation.steps, activation.name) if activation else (dense.steps, None)
    return Match(
        steps=steps,
        operands={"x": dense.x, **dense.parameters()},
        results={"out": steps[-1].outvars[0]},
        run=functools.partial(_run, dense, name),
        is_optional=activation.is_inner
        if activation
        else steps[-1].primitive.name in ("reshape", "transpose"),
        activation=name,
        bias=dense.bias is not None,
    )


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    out, layers = end.outvars[0], graph.analysis(dense_layers)
    for activation in graph.analysis(Activations).ending_at(out):
        yield from (_match(dense, activation) for dense in layers.get(activation.z, ()))
        if activation.z not in layers and (step := graph.step_after(layers.get, activation.z)):
            yield Miss(step, f"{step.primitive.name} lies between the layer and its {activation.name}")
    yield from map(_match, layers.get(out, ()))
    if end.primitive.name == "dot_general" and out not in layers and (why := why_not_dense(end)):
        yield Miss(end, why)
    if any(var in layers for var in variables(end.invars)) and (why := why_lookalike(graph, end)):
        yield Miss(end, why)


PATTERN = Pattern("linear", _find, FUNCTIONS)
