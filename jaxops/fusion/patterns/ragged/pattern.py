"""`ragged_dot_general` with ragged rows, and a `dot_general` with one batch axis, as of experts."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern, rounds_result
from jaxops.fusion.sites import PRODUCTS, is_of_experts
from jaxops.ir.axes import Layout, overlap
from jaxops.ir.graph import Graph, fits_our_ops, why_unfit
from jaxops.ir.jaxprs import Equation, Var, element_count
from jaxops.ir.terms import Term
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.ragged.groups import MOST_ROWS, bounds
from jaxops.ops.ragged.rule import BatchedDot, RaggedDot

_SENSITIVE = ("approx_top_k", "argmax", "argmin", "exp", "reduce_max", "reduce_min", "sort", "top_k")


class _Stack(NamedTuple):
    """The weights before any transposes, which would copy them all, and their gradient too."""

    source: Term
    layout: Layout  # As the op takes them, after any axes of a vmap.
    is_transposed: bool

    @classmethod
    def of(cls, graph: Graph, w: Var, batch: int, group: int, summed: int) -> "_Stack":
        layout = Layout.of(w, "w")
        is_sharded = any(w.aval.sharding.spec.partitions)
        *_, source = Term(graph, w, layout).sources(
            ("transpose",) if is_sharded else ("reshape", "transpose")
        )
        if any(source.var.aval.sharding.spec.partitions) and source.var.aval.ndim != w.aval.ndim:
            source = Term(graph, w, layout)
        (free,) = set(range(batch, batch + 3)) - {group, summed}
        is_transposed = overlap(source.layout.axes[-1:], layout.dims[summed])
        order = (*range(batch), group, *((free, summed) if is_transposed else (summed, free)))
        return cls(source, layout.with_dims(layout.dims[dim] for dim in order), is_transposed)

    def arranged(self, array: Array) -> Array:
        return self.source.arranged(array, self.layout)


def _is_normalised(graph: Graph, product: Equation) -> bool:
    """Whether a softmax or a choice reads its result, through steps that keep its size."""
    (out,) = product.outvars

    def goes_on(var: Var) -> bool:
        return element_count(var) == element_count(out) and not graph.maker(var, *PRODUCTS)

    return any(eqn.primitive.name in _SENSITIVE for eqn in graph.following([out], goes_on))


def _op(
    kind: type[RaggedDot], autocast: Autocast, product: Equation, stack: _Stack, is_wide: bool
) -> RaggedDot:
    """Unless it `is_wide`, its result is rounded as the product's would be, since the backward keeps it."""
    dtype = autocast.operand_dtype(product)
    layer = make_layer(
        dtype, product.params["precision"] or lax.Precision.DEFAULT, transpose_w=stack.is_transposed
    )
    if not autocast.casts or dtype.itemsize > 2:
        return kind(layer=layer, out_dtype=product.outvars[0].aval.dtype, out_dtype_is_explicit=True)
    return kind(
        layer=dataclasses.replace(layer, may_round=rounds_result(autocast, product, dtype)),
        out_dtype=product.outvars[0].aval.dtype if is_wide else autocast.product_result(product),
        out_dtype_is_explicit=True,
    )


def _run_ragged(
    product: Equation, stack: _Stack, is_wide: bool, autocast: Autocast, operands: Arrays
) -> Arrays:
    numbers = product.params["ragged_dot_dimension_numbers"]
    ((x_summed,), _), (batch, _) = numbers.dot_dimension_numbers

    def one(x: Array, w: Array, sizes: Array) -> Array:
        x = jnp.moveaxis(x, x_summed - len(batch), 1)
        arrays = {"x": x, "w": w, **bounds(sizes, x.shape[0], len(w))}
        return autocast.apply(_op(RaggedDot, autocast, product, stack, is_wide), arrays)["out"]

    function = one
    for _ in batch:
        function = jax.vmap(function, (0, 0, 0 if operands["sizes"].ndim > 1 else None))
    return {"out": function(operands["x"], stack.arranged(operands["w"]), operands["sizes"])}


def _why_not_ragged_dot(product: Equation) -> str | None:
    numbers, params = product.params["ragged_dot_dimension_numbers"], product.params
    (summed, _), batches = numbers.dot_dimension_numbers
    count, (x, w, _) = len(batches[0]), product.invars
    if numbers.lhs_ragged_dimensions[0] in (*summed, *batches[0]):
        return "its groups lie along a summed or a batch axis, and not along the rows"
    is_plain = (len(summed), x.aval.ndim, w.aval.ndim) == (1, count + 2, count + 3)
    if not is_plain or any(tuple(batch) != tuple(range(count)) for batch in batches):
        return "it has more axes than ragged_dot, or a vmap of that"
    if element_count(x) > MOST_ROWS and max(x.aval.shape) > MOST_ROWS:
        return f"it has over {MOST_ROWS:,} rows"
    given = (name for name in ("group_offset", "reduction_order") if params.get(name) is not None)
    return next((f"it has a {name}" for name in given), None)


def _run_batched(
    product: Equation, side: int, stack: _Stack, is_wide: bool, autocast: Autocast, operands: Arrays
) -> Arrays:
    """`side` is the weights'."""
    summed, batch = product.params["dimension_numbers"]
    x = jnp.moveaxis(operands["x"], (*batch[1 - side], *summed[1 - side]), (0, -1))
    w = stack.arranged(operands["w"])
    out = autocast.apply(_op(BatchedDot, autocast, product, stack, is_wide), {"x": x, "w": w})["out"]
    return {"out": out if side else jnp.moveaxis(out, -1, 1)}


def _weights_side(graph: Graph, product: Equation) -> int:
    """Of two stacks of matrices, the left one is the weights only if the result is then transposed."""
    ranks = [var.aval.ndim for var in product.invars]
    users = graph.users(product.outvars[0])
    is_swapped = len(users) == 1 and tuple(users[0].params.get("permutation", ())) == (0, 2, 1)
    return int(ranks[1] == 3 and not (ranks[0] == 3 and is_swapped))


def _why_not(product: Equation) -> str | None:
    if unfit := [var for var in (*product.invars[:2], *product.outvars) if not fits_our_ops(var)]:
        return why_unfit(unfit[0])
    if isinstance(precision := product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"its precision names the algorithm {precision}"
    return None if product.primitive.name == "dot_general" else _why_not_ragged_dot(product)


def _find(graph: Graph, product: Equation) -> Iterator[Match | Miss]:
    if not is_of_experts(product):
        return
    if why := _why_not(product):
        yield Miss(product, why)
        return
    if product.primitive.name == "dot_general":
        (summed, batch), side = product.params["dimension_numbers"], _weights_side(graph, product)
        stack = _Stack.of(graph, product.invars[side], 0, batch[side][0], summed[side][0])
        operands = {"x": product.invars[1 - side], "w": stack.source.var}
        run = functools.partial(_run_batched, product, side, stack, _is_normalised(graph, product))
    else:
        numbers, (x, w, sizes) = product.params["ragged_dot_dimension_numbers"], product.invars
        summed, batch = numbers.dot_dimension_numbers
        stack = _Stack.of(graph, w, len(batch[0]), numbers.rhs_group_dimensions[0], summed[1][0])
        operands, run = (
            {"x": x, "w": stack.source.var, "sizes": sizes},
            functools.partial(_run_ragged, product, stack, _is_normalised(graph, product)),
        )
    yield Match(
        steps=[product],
        operands=operands,
        results={"out": product.outvars[0]},
        run=run,
        absorbs=("ragged_dot" if "sizes" in operands else "linear",),
        follows_requests=True,
    )


PATTERN = Pattern("ragged_dot", _find, primitives=("dot_general", "ragged_dot_general"))
