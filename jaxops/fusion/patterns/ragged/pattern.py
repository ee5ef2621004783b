"""`ragged_dot_general` with ragged rows, and a `dot_general` with one batch axis, as of experts."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.fusion.sites import is_of_experts
from jaxops.ir.graph import Graph, fits_our_ops, why_unfit
from jaxops.ir.jaxprs import Equation, element_count
from jaxops.ops.linear.arguments import make_layer
from jaxops.ops.ragged.groups import MOST_ROWS, bounds
from jaxops.ops.ragged.rule import BatchedDot, RaggedDot


def _weights(w: Array, group: int, summed: int) -> tuple[Array, bool]:
    """With the groups first, and whether each matrix is then transposed."""
    return jnp.moveaxis(w, group, 0), summed == max({0, 1, 2} - {group})


def _op(kind: type[RaggedDot], autocast: Autocast, product: Equation, is_transposed: bool) -> RaggedDot:
    """Its result is rounded as the product's would be, since a mixture stores it for every expert's rows."""
    dtype, out = autocast.operand_dtype(product), product.outvars[0].aval.dtype
    layer = make_layer(dtype, product.params["precision"] or lax.Precision.DEFAULT, transpose_w=is_transposed)
    rounds = autocast.casts and dtype.itemsize == 2
    return kind(
        layer=layer, out_dtype=autocast.product_result(product) if rounds else out, out_dtype_is_explicit=True
    )


def _run_ragged(product: Equation, autocast: Autocast, operands: Arrays) -> Arrays:
    numbers = product.params["ragged_dot_dimension_numbers"]
    ((x_summed,), (w_summed,)), (batch, _) = numbers.dot_dimension_numbers

    def one(x: Array, w: Array, sizes: Array) -> Array:
        x = jnp.moveaxis(x, x_summed - len(batch), 1)
        w, is_transposed = _weights(w, numbers.rhs_group_dimensions[0] - len(batch), w_summed - len(batch))
        arrays = {"x": x, "w": w, **bounds(sizes, x.shape[0], len(w))}
        return autocast.apply(_op(RaggedDot, autocast, product, is_transposed), arrays)["out"]

    function = one
    for _ in batch:
        function = jax.vmap(function, (0, 0, 0 if operands["sizes"].ndim > 1 else None))
    return {"out": function(operands["x"], operands["w"], operands["sizes"])}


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


def _run_batched(product: Equation, side: int, autocast: Autocast, operands: Arrays) -> Arrays:
    """`side` is the weights'."""
    summed, batch = product.params["dimension_numbers"]
    x = jnp.moveaxis(operands["x"], (*batch[1 - side], *summed[1 - side]), (0, -1))
    w, is_transposed = _weights(operands["w"], batch[side][0], summed[side][0])
    out = autocast.apply(_op(BatchedDot, autocast, product, is_transposed), {"x": x, "w": w})["out"]
    return {"out": out if side else jnp.moveaxis(out, -1, 1)}


def _weights_side(graph: Graph, product: Equation) -> int:
    """Of two stacks of matrices, the left one is the weights only if the result is then transposed."""
    ranks = [var.aval.ndim for var in product.invars]
    users = graph.users(product.outvars[0])
    is_swapped = len(users) == 1 and tuple(users[0].params.get("permutation", ())) == (0, 2, 1)
    return int(ranks[1] == 3 and not (ranks[0] == 3 and is_swapped))


def _find(graph: Graph, product: Equation) -> Iterator[Match | Miss]:
    if not is_of_experts(product):
        return
    if product.primitive.name == "dot_general":
        side = _weights_side(graph, product)
        operands = {"x": product.invars[1 - side], "w": product.invars[side]}
        why, run = None, functools.partial(_run_batched, product, side)
    else:
        operands = dict(zip(("x", "w", "sizes"), product.invars, strict=True))
        why, run = _why_not_ragged_dot(product), functools.partial(_run_ragged, product)
    if unfit := [var for var in (*product.invars[:2], *product.outvars) if not fits_our_ops(var)]:
        why = why_unfit(unfit[0])
    if isinstance(precision := product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        why = f"its precision names the algorithm {precision}"
    if why:
        yield Miss(product, why)
    else:
        results = {"out": product.outvars[0]}
        yield Match(
            steps=[product],
            operands=operands,
            results=results,
            run=run,
            absorbs=("linear" if "sizes" not in operands else "ragged_dot",),
            follows_requests=True,
        )


PATTERN = Pattern("ragged_dot", _find, primitives=("dot_general", "ragged_dot_general"))
