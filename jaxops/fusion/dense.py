"""Recognises dense products, and follows each through transposes, reshapes and its bias."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from jaxops.amp.values import is_castable
from jaxops.fusion.graph import Graph, Var
from jaxops.jaxprs import Equation

Shape = tuple[Any, ...]
Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a program arranges a `[..., N]` result: reshaped to `rows + features`, then put in `order`."""

    rows: Shape
    features: Shape
    order: Axes

    @property
    def feature_axes(self) -> Axes:
        return tuple(self.order.index(axis) for axis in range(len(self.rows), len(self.order)))

    @property
    def is_transposed(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    def arranged(self, array: Array) -> Array:
        return lax.transpose(lax.reshape(array, self.rows + self.features), self.order)


@dataclasses.dataclass(frozen=True)
class Dense:
    """`activation(x @ w + bias)`. K and N may each span several axes, as they do for attention heads."""

    product: Equation
    x: Var
    x_axes: Axes  # The contracted ones, in the order of w's.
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


def _can_merge(var: Var, axes: Sequence[int]) -> bool:
    """An Explicit mesh refuses most reshapes of sharded axes."""
    return len(axes) == 1 or all(var.aval.sharding.spec[axis] is None for axis in axes)


def _reading(graph: Graph, eqn: Equation, w_side: int) -> Dense | None:
    """The product with one of its operands as the weight, whose contracted axes must come first or last."""
    summed = eqn.params["dimension_numbers"][0]
    x, w = graph.unvaried(eqn.invars[1 - w_side]), graph.unvaried(eqn.invars[w_side])
    pairs = sorted(zip(summed[w_side], summed[1 - w_side], strict=True))
    w_axes, x_axes = ([int(axis) for axis in axes] for axes in zip(*pairs, strict=True))
    free = [axis for axis in range(w.aval.ndim) if axis not in w_axes]
    if not free or list(range(w.aval.ndim)) not in (w_axes + free, free + w_axes):
        return None
    if not (_can_merge(x, x_axes) and _can_merge(w, w_axes) and _can_merge(w, free)):
        return None

    rows = tuple(size for axis, size in enumerate(x.aval.shape) if axis not in x_axes)
    features, transpose_w = tuple(w.aval.shape[axis] for axis in free), free[0] == 0
    while (transpose := graph.maker(w, "transpose")) and transpose.params["permutation"] == (1, 0):
        w, transpose_w = graph.unvaried(transpose.invars[0]), not transpose_w
    axes = tuple(range(len(rows) + len(features)))
    order = axes if w_side else axes[len(rows) :] + axes[: len(rows)]
    return Dense(eqn, x, tuple(x_axes), w, transpose_w, Layout(rows, features, order))


def _is_dense(eqn: Equation) -> bool:
    if eqn.primitive.name != "dot_general" or not fits_our_ops(*eqn.invars, *eqn.outvars):
        return False
    summed, batch = eqn.params["dimension_numbers"]
    has_algorithm = isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return len(summed[0]) > 0 and len(batch[0]) == 0 and not has_algorithm


def _bias(graph: Graph, term: Var, shape: Shape, axes: Axes) -> Var | None:
    """The array that `term` repeats over the rows of `shape`, if it has one value for each feature."""
    term = graph.unvaried(term)
    sizes = term.aval.shape
    if (broadcast := graph.maker(term, "broadcast_in_dim")) and len(broadcast.invars) == 1:
        term = graph.unvaried(broadcast.invars[0])
        kept = dict(zip(broadcast.params["broadcast_dimensions"], term.aval.shape, strict=True))
        sizes = tuple(kept.get(axis, 1) for axis in range(len(sizes)))
        spanned = [axis for axis, size in kept.items() if size != 1]
        if spanned != sorted(spanned):  # A broadcast may transpose too.
            return None
    is_bias = sizes == tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    flattens = list(axes) == sorted(axes) and (len(axes) == 1 or _can_merge(term, range(term.aval.ndim)))
    return term if is_bias and flattens and fits_our_ops(term) else None


def _extended(graph: Graph, dense: Dense, var: Var, eqn: Equation) -> Dense | None:
    """`dense`, whose result is `var`, followed by `eqn`."""
    name, layout = eqn.primitive.name, dense.layout
    if name == "transpose":
        order = tuple(layout.order[axis] for axis in eqn.params["permutation"])
        return dataclasses.replace(dense, layout=dataclasses.replace(layout, order=order))
    if name == "reshape" and eqn.params["dimensions"] is eqn.params["sharding"] is None:
        new, count = eqn.outvars[0].aval.shape, len(layout.features)
        if not layout.is_transposed and new[-count:] == layout.features:
            return dataclasses.replace(
                dense, layout=Layout(new[:-count], new[-count:], tuple(range(len(new))))
            )
    if name == "add" and dense.bias is None:
        (term,) = (operand for operand in eqn.invars if operand is not var)
        if (bias := _bias(graph, term, var.aval.shape, layout.feature_axes)) is not None:
            return dataclasses.replace(dense, bias=bias)
    return None


def _awkwardness(dense: Dense) -> tuple[int, bool]:
    return len(dense.layout.features), dense.layout.is_transposed


def dense_layers(graph: Graph) -> dict[Var, list[Dense]]:
    """The ways to read each variable as a dense layer with no activation, the plainest first."""
    found = collections.defaultdict(list)
    for product in filter(graph.may_absorb, filter(_is_dense, graph.equations)):
        for w_side in (1, 0):
            dense = _reading(graph, product, w_side)
            var = product.outvars[0]
            while dense:
                found[var].append(dense)
                if not (eqn := graph.sole_user(var)) or len(eqn.outvars) != 1 or not graph.may_absorb(eqn):
                    break
                dense, var = _extended(graph, dense, var, eqn), eqn.outvars[0]
    return {var: sorted(each, key=_awkwardness) for var, each in found.items()}
