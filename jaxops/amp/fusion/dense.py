"""Recognises dense products, and follows each through transposes, reshapes and its bias."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax import Array, lax

from jaxops.amp.fusion.graph import Graph, Var
from jaxops.amp.jaxprs import Equation
from jaxops.amp.values import is_castable


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a program arranges a `[..., features]` array: reshaped to `rows`, then transposed by `order`."""

    rows: tuple[Any, ...]
    order: tuple[int, ...]

    @property
    def feature_axis(self) -> int:
        return self.order.index(len(self.rows))

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    def arranged(self, array: Array) -> Array:
        return lax.transpose(lax.reshape(array, (*self.rows, array.shape[-1])), self.order)


@dataclasses.dataclass(frozen=True)
class Dense:
    """`activation(x @ w + bias)`, in some layout."""

    product: Equation
    x: Var
    x_axis: int  # The contracted one.
    w: Var
    transpose_w: bool
    layout: Layout
    bias: Var | None = None
    activation: str | None = None


def _is_plain(aval: Any) -> bool:
    """Our ops don't take arrays that are still to be summed across devices."""
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    return not (spec.unreduced or spec.reduced or manual.unreduced or manual.reduced)


def fits_our_ops(*variables: Var) -> bool:
    return all(is_castable(var.aval) and _is_plain(var.aval) for var in variables)


def _readings(graph: Graph, eqn: Equation) -> Iterator[Dense]:
    """Either operand of a product can be its weight, if it is a matrix."""
    summed, batch = eqn.params["dimension_numbers"]
    has_algorithm = isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if len(summed[0]) != 1 or len(batch[0]) or has_algorithm or not fits_our_ops(*eqn.invars, *eqn.outvars):
        return
    for x_side, w_side in ((0, 1), (1, 0)):
        x, w = (graph.unvaried(eqn.invars[side]) for side in (x_side, w_side))
        x_axis, transpose_w = int(summed[x_side][0]), bool(summed[w_side][0])
        if w.aval.ndim != 2:
            continue
        while (transpose := graph.maker(w, "transpose")) and transpose.params["permutation"] == (1, 0):
            w, transpose_w = graph.unvaried(transpose.invars[0]), not transpose_w
        rows = x.aval.shape[:x_axis] + x.aval.shape[x_axis + 1 :]
        order = (*range(len(rows)), len(rows)) if w_side else (len(rows), *range(len(rows)))
        yield Dense(eqn, x, x_axis, w, transpose_w, Layout(rows, order))


def _bias(graph: Graph, term: Var, shape: tuple[Any, ...], axis: int) -> Var | None:
    """The array that `term` repeats over the rows of `shape`, if it has one value for each feature."""
    term = graph.unvaried(term)
    sizes = term.aval.shape
    if (broadcast := graph.maker(term, "broadcast_in_dim")) and len(broadcast.invars) == 1:
        term = graph.unvaried(broadcast.invars[0])
        kept = dict(zip(broadcast.params["broadcast_dimensions"], term.aval.shape, strict=True))
        sizes = tuple(kept.get(i, 1) for i in range(len(sizes)))
    is_bias = sizes == tuple(size if i == axis else 1 for i, size in enumerate(shape))
    return term if is_bias and fits_our_ops(term) else None


def _extended(graph: Graph, dense: Dense, var: Var, eqn: Equation) -> Dense | None:
    """`dense`, whose result is `var`, followed by `eqn`."""
    name, layout, shape = eqn.primitive.name, dense.layout, var.aval.shape
    if name == "transpose":
        order = tuple(layout.order[axis] for axis in eqn.params["permutation"])
        return dataclasses.replace(dense, layout=Layout(layout.rows, order))
    if name == "reshape" and eqn.params["dimensions"] is eqn.params["sharding"] is None:
        new = eqn.outvars[0].aval.shape
        if not layout.is_transposed and new[-1:] == shape[-1:]:
            return dataclasses.replace(dense, layout=Layout(new[:-1], tuple(range(len(new)))))
    if name == "add" and dense.bias is None:
        (term,) = (operand for operand in eqn.invars if operand is not var)
        if (bias := _bias(graph, term, shape, layout.feature_axis)) is not None:
            return dataclasses.replace(dense, bias=bias)
    return None


def dense_layers(graph: Graph) -> dict[Var, list[Dense]]:
    """The ways to read each variable as a dense layer with no activation, the least transposed first."""
    found = collections.defaultdict(list)
    for product in graph.equations:
        if product.primitive.name != "dot_general" or not graph.may_absorb(product):
            continue
        for reading in _readings(graph, product):
            dense: Dense | None = reading
            var = product.outvars[0]
            while dense:
                found[var].append(dense)
                if not (eqn := graph.sole_user(var)) or len(eqn.outvars) != 1 or not graph.may_absorb(eqn):
                    break
                dense, var = _extended(graph, dense, var, eqn), eqn.outvars[0]
    return {var: sorted(each, key=lambda dense: dense.layout.is_transposed) for var, each in found.items()}
