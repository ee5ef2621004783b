"""Recognises dense products, and follows each through transposes, reshapes and its bias."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays, Shape
from jaxops.base.dtypes import common_dtype
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.ir.jaxprs import Equation, Var, variables

Axes = tuple[int, ...]

_MOST_STEPS = 16  # Of one layer. Nested vmaps leave about five.


@dataclasses.dataclass(frozen=True)
class DenseLayout:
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
    """`x @ w + bias`. K and N may each span several axes, as they do for attention heads."""

    steps: tuple[Equation, ...]  # The product first.
    x_side: int  # Which of its operands x is.
    x: Var
    x_axes: Axes  # The contracted ones, in the order of w's.
    w: Var
    transpose_w: bool
    layout: DenseLayout
    bias: Var | None = None

    @property
    def product(self) -> Equation:
        return self.steps[0]

    @property
    def operand_dtype(self) -> np.dtype:
        return common_dtype(self.x.aval.dtype, self.w.aval.dtype)

    def parameters(self, suffix: str = "") -> dict[str, Var]:
        return {f"w{suffix}": self.w} | ({} if self.bias is None else {f"bias{suffix}": self.bias})

    def flattened(self, operands: Arrays, suffix: str = "") -> Arrays:
        """Its `parameters` among the operands, as a matrix and a vector."""
        w, split = operands[f"w{suffix}"], len(self.layout.features if self.transpose_w else self.x_axes)
        matrix = {f"w{suffix}": w.reshape(math.prod(w.shape[:split]), math.prod(w.shape[split:]))}
        return matrix | ({} if self.bias is None else {f"bias{suffix}": operands[f"bias{suffix}"].ravel()})


def merged(array: Array, axes: Axes, first: bool = False) -> Array:
    """With `axes` made into one, which comes first or last."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    rest, size = [array.shape[axis] for axis in others], math.prod(array.shape[axis] for axis in axes)
    if first:
        return array.transpose(*axes, *others).reshape(size, *rest)
    return array.transpose(*others, *axes).reshape(*rest, size)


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
    while (transpose := graph.skippable(w, "transpose")) and transpose.params["permutation"] == (1, 0):
        w, transpose_w = graph.unvaried(transpose.invars[0]), not transpose_w
    axes = tuple(range(len(rows) + len(features)))
    order = axes if w_side else axes[len(rows) :] + axes[: len(rows)]
    return Dense((eqn,), 1 - w_side, x, tuple(x_axes), w, transpose_w, DenseLayout(rows, features, order))


def _is_unbatched_product(eqn: Equation) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    summed, batch = eqn.params["dimension_numbers"]
    return len(summed[0]) > 0 and len(batch[0]) == 0


def _why_unsupported(product: Equation) -> str | None:
    if isinstance(precision := product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"its precision names the algorithm {precision}"
    if unfit := [var.aval for var in (*product.invars, *product.outvars) if not fits_our_ops(var)]:
        return f"fusion takes no {unfit[0].str_short()}"
    return None


def why_not_dense(product: Equation) -> str | None:
    """For a product that `dense_layers` leaves out, if it looks like a layer."""
    out = product.outvars[0].aval
    if not (_is_unbatched_product(product) and out.shape and jnp.issubdtype(out.dtype, jnp.floating)):
        return None
    return _why_unsupported(product) or "neither operand is a matrix without moving or gathering its axes"


def bias_in(graph: Graph, term: Var, shape: Shape, axes: Axes) -> Var | None:
    """The array that `term` repeats over the rows of `shape`, if it has one value for each feature."""
    term = graph.unvaried(term)
    sizes = term.aval.shape
    if (broadcast := graph.skippable(term, "broadcast_in_dim")) and len(broadcast.invars) == 1:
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
    dense = dataclasses.replace(dense, steps=(*dense.steps, eqn))
    if name == "transpose":
        order = tuple(layout.order[axis] for axis in eqn.params["permutation"])
        return dataclasses.replace(dense, layout=dataclasses.replace(layout, order=order))
    if name == "reshape" and eqn.params["dimensions"] is eqn.params["sharding"] is None:
        new, count = eqn.outvars[0].aval.shape, len(layout.features)
        if not layout.is_transposed and new[-count:] == layout.features:
            return dataclasses.replace(
                dense, layout=DenseLayout(new[:-count], new[-count:], tuple(range(len(new))))
            )
    if name == "add" and dense.bias is None and eqn.outvars[0].aval.shape == var.aval.shape:
        term = eqn.invars[eqn.invars[0] is var]
        if (bias := bias_in(graph, term, var.aval.shape, layout.feature_axes)) is not None:
            return dataclasses.replace(dense, bias=bias)
    return None


def _awkwardness(dense: Dense) -> tuple[int, bool]:
    return len(dense.layout.features), dense.layout.is_transposed


def dense_layers(graph: Graph) -> dict[Var, list[Dense]]:
    """The ways to read each variable as a dense layer, the plainest first."""
    found: dict[Var, list[Dense]] = {}
    for eqn in graph.equations:
        if _is_unbatched_product(eqn) and not _why_unsupported(eqn):
            readings = [_reading(graph, eqn, w_side) for w_side in (1, 0)]
        else:
            readings = [
                _extended(graph, dense, var, eqn)
                for var in variables(eqn.invars)
                for dense in found.get(var, ())
                if len(dense.steps) < _MOST_STEPS
            ]
        if any(readings):
            found[eqn.outvars[0]] = list(filter(None, readings))
    return {var: sorted(each, key=_awkwardness) for var, each in found.items()}
