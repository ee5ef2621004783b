"""A convolution, then `+ bias` and an activation if they follow."""

import dataclasses
import functools
from collections.abc import Iterator

from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import common_dtype
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern, rounds_result
from jaxops.fusion.patterns.linear.activations import FUNCTIONS, Activation, Activations
from jaxops.fusion.patterns.linear.dense import Biased, followed_to, why_unsupported
from jaxops.fusion.patterns.linear.pattern import result_dtype
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import Layout
from jaxops.ir.graph import Graph
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ops.conv.geometry import Geometry
from jaxops.ops.conv.rule import Conv
from jaxops.ops.linear.arguments import make_layer


def _channels(product: Equation) -> int:
    return product.params["dimension_numbers"].out_spec[1]


def _layout(product: Equation) -> Layout:
    return Layout.of(product.outvars[0], "out")


def _readings(graph: Graph, product: Equation) -> list[Biased]:
    rows = _layout(product).without([_channels(product)]).axes
    return [] if why_unsupported(product) else [Biased(steps=(product,), layout=_layout(product), rows=rows)]


def _layers_at(graph: Graph, var: Var) -> Iterator[Biased]:
    return (
        each
        for each in followed_to(graph, var, "conv_general_dilated", _readings)
        if not each.layout.is_sliced
    )


def _run(found: Biased, activation: str | None, autocast: Autocast, operands: Arrays) -> Arrays:
    product, layout = found.product, _layout(found.product)
    x, w = (var.aval for var in product.invars)
    dtype = autocast.dtype("conv_general_dilated") if autocast.casts else common_dtype(x.dtype, w.dtype)
    layer = make_layer(dtype, product.params["precision"] or lax.Precision.DEFAULT, activation)
    op = Conv(
        layer=dataclasses.replace(layer, may_round=rounds_result(autocast, product, dtype)),
        geometry=Geometry.of(product.params, x.shape, w.shape),
        out_dtype=result_dtype(autocast, found, "bias", activation),
        # Images are large for their work, so a bare result isn't widened.
        out_dtype_is_explicit=not (found.bias or activation),
    )
    if found.bias:
        operands = operands | {
            "bias": found.bias.arranged(operands["bias"], Layout((layout.dims[_channels(product)],)))
        }
    return {"out": arranged(autocast.apply(op, operands)["out"], layout, found.layout)}


def _match(found: Biased, activation: Activation | None = None) -> Match:
    steps, name = (
        (*found.steps, *(activation.steps if activation else ())),
        activation.name if activation else None,
    )
    x, w = found.product.invars
    return Match(
        steps=steps,
        operands={"x": x, "w": w} | ({"bias": found.bias.var} if found.bias else {}),
        results={"out": steps[-1].outvars[0]},
        run=functools.partial(_run, found, name),
        is_optional=bool(activation and activation.is_inner),
        activation=name,
        bias=found.bias is not None,
    )


def _has_convolutions(graph: Graph) -> bool:
    return any(eqn.primitive is lax.conv_general_dilated_p for eqn in graph.equations)


def _find(graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    if not graph.analysis(_has_convolutions):
        return
    for activation in graph.analysis(Activations).ending_at(end.outvars[0]):
        yield from (_match(each, activation) for each in _layers_at(graph, activation.z))
    if end.primitive.name in ("add", "conv_general_dilated"):
        yield from map(_match, _layers_at(graph, end.outvars[0]))
    if end.primitive is lax.conv_general_dilated_p and (why := why_unsupported(end)):
        yield Miss(end, why)


PATTERN = Pattern("conv_general_dilated", _find, FUNCTIONS)
