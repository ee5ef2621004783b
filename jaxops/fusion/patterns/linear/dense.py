"""Recognises dense products, and follows each through moves, widening and its bias."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import common_dtype
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import MOVES, Axes, Layout, Slice, across, after, covered, overlap
from jaxops.ir.graph import Graph, fits_our_ops, is_widening, why_unfit
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.terms import Term

_MOST_STEPS = 16  # Of one layer. Nested vmaps leave about five.


def _can_merge(axes: Axes) -> bool:
    """An Explicit mesh refuses most reshapes of sharded axes."""
    return len(axes) < 2 or not any(axis.is_sharded for axis in axes)


@dataclasses.dataclass(frozen=True)
class Projection:
    """`x @ w`. It may sum several axes, and have several of features, as for attention heads."""

    product: Equation
    side: int  # Which of its operands w is.
    x: Term
    w: Term
    depth: Axes
    features: Axes
    row_dims: tuple[Axes, ...]

    @classmethod
    def of(cls, product: Equation, x: Term, w: Term, side: int) -> "Projection | None":
        """None if w is a vector, or if an Explicit mesh is in the way."""
        summed = product.params["dimension_numbers"][0]
        depth, rows = w.layout.along(sorted(summed[side])), x.layout.without(summed[1 - side]).dims
        if w.var.aval.ndim == len(summed[side]):
            return None
        *_, x = x.sources(("pvary",))
        *_, w = w.sources(("pvary", "transpose") if w.var.aval.ndim == 2 else ("pvary",))
        features = tuple(axis for axis in w.layout.axes if axis not in depth)
        return (
            cls(product, side, x, w, depth, features, rows)
            if _can_merge(depth) and _can_merge(features)
            else None
        )

    @property
    def transpose_w(self) -> bool:
        return (
            bool(self.depth)
            and self.w.layout.axes == self.features + self.depth != self.depth + self.features
        )

    @property
    def operand_dtype(self) -> np.dtype:
        return common_dtype(self.x.dtype, self.w.dtype)

    def rows(self, layout: Layout) -> Layout:
        """Of x, with these rows."""
        return layout.with_dims((*layout.dims, self.depth))

    def matrix(self, layout: Layout, features: Axes) -> Layout:
        """Of w, with these features and the picks of that layout."""
        return layout.with_dims((features, self.depth) if self.transpose_w else (self.depth, features))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Biased:
    """A matmul or a convolution, and what follows it up to its bias."""

    steps: tuple[Equation, ...]  # The product first.
    layout: Layout  # Of its result.
    rows: Axes  # Those that a bias doesn't have.
    bias: Term | None = None

    @property
    def product(self) -> Equation:
        return self.steps[0]

    @property
    def is_widened(self) -> bool:
        return any(map(is_widening, self.steps))


AnyLayer = TypeVar("AnyLayer", bound=Biased)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Biased):
    matmul: Projection

    def parameters(self, suffix: str = "") -> dict[str, Var]:
        return {f"w{suffix}": self.matmul.w.var} | ({f"bias{suffix}": self.bias.var} if self.bias else {})

    def flattened(self, operands: Arrays, suffix: str = "", features: Axes | None = None) -> Arrays:
        """Its `parameters` among the operands, as a matrix and a vector."""
        matmul, features = self.matmul, self.matmul.features if features is None else features
        found = {
            f"w{suffix}": matmul.w.arranged(operands[f"w{suffix}"], matmul.matrix(self.layout, features))
        }
        if self.bias:
            found[f"bias{suffix}"] = self.bias.arranged(
                operands[f"bias{suffix}"], self.layout.with_dims([features])
            )
        return found

    def arranged(self, out: Array) -> Array:
        """The op's result, as the program has it."""
        return arranged(out, Layout((*self.matmul.row_dims, self.matmul.features)), self.layout)


def why_unsupported(product: Equation) -> str | None:
    if unfit := [var for var in (*product.invars, *product.outvars) if not fits_our_ops(var)]:
        return why_unfit(unfit[0])
    if product.primitive is lax.dot_general_p and product.params["dimension_numbers"][1][0]:
        return "a matmul with batch axes is fused only in attention, or as one batch of matrices"
    if isinstance(precision := product.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"its precision names the algorithm {precision}"
    return None


def _extended(graph: Graph, dense: AnyLayer, eqn: Equation) -> AnyLayer | None:
    """`dense`, followed by `eqn`."""
    var, layout, rows = dense.steps[-1].outvars[0], dense.layout, dense.rows
    dense = dataclasses.replace(dense, steps=(*dense.steps, eqn))
    if is_widening(eqn):
        return dense
    if eqn.primitive.name in MOVES:
        placement = eqn.params.get("sharding") if eqn.primitive.name == "reshape" else None
        if (placement and any(placement.spec)) or not (moved := after(eqn, layout)) or moved.is_broadcast:
            return None
        parts = [*moved.picks, *(axis.origin for axis in moved.axes if isinstance(axis.origin, Slice))]
        return (
            None
            if any(overlap(part.of, rows) for part in parts)
            else dataclasses.replace(dense, layout=moved)
        )
    other = eqn.invars[eqn.invars[0] is var]
    if dense.bias or other is var or eqn.outvars[0].aval.shape != var.aval.shape or not other.aval.ndim:
        return None
    *_, bias = Term(graph, other, layout.of_input(other)).sources(("broadcast_in_dim", "pvary", "reshape"))
    is_bias = covered(bias.layout.axes) == covered(axis for axis in layout.axes if not overlap([axis], rows))
    return dataclasses.replace(dense, bias=bias) if is_bias and _can_merge(bias.layout.axes) else None


def _readings(graph: Graph, product: Equation) -> list[Dense]:
    """With either operand as the weight, the plainest first. Axes are named by role, so layers compare."""
    found = []
    for side in () if why_unsupported(product) else (1, 0):
        *layouts, out = across(product, 1 - side, Layout.of(product.invars[1 - side], "x"), "w")
        x, w = (Term(graph, product.invars[place], layouts[place]) for place in (1 - side, side))  # type: ignore[arg-type]
        if out and (matmul := Projection.of(product, x, w, side)):
            found.append(
                Dense(matmul=matmul, steps=(product,), layout=out, rows=Layout(matmul.row_dims).axes)
            )

    def awkwardness(dense: Dense) -> tuple[int, bool]:
        while (
            len(users := graph.users(dense.steps[-1].outvars[0])) == 1
            and users[0].primitive.name == "transpose"
        ):
            if len(dense.steps) > _MOST_STEPS or not (later := _extended(graph, dense, users[0])):
                break
            dense = later
        matmul = dense.matmul
        return matmul.w.var.aval.ndim, dense.layout.axes != Layout((*matmul.row_dims, matmul.features)).axes

    return sorted(found, key=awkwardness) if len(found) > 1 else found


def followed_to(
    graph: Graph,
    var: Var,
    primitive: str,
    readings: Callable[[Graph, Equation], list[AnyLayer]],
    reach: int = _MOST_STEPS,
    may_add: bool = True,
) -> Iterator[AnyLayer]:
    """The ways to read the variable as a layer, given the `readings` of a product of that primitive."""
    if not reach or (eqn := graph.maker(var)) is None:
        return
    name = eqn.primitive.name
    if name == primitive:
        yield from graph.analysis(readings, eqn)
    elif name in MOVES or is_widening(eqn) or (name == "add" and may_add):
        for source in eqn.invars[: 1 + (name == "add")]:
            for layer in followed_to(
                graph, source, primitive, readings, reach - 1, may_add and name != "add"
            ):
                yield from filter(None, [_extended(graph, layer, eqn)])


def layers_at(graph: Graph, var: Var) -> Iterator[Dense]:
    """The ways to read the variable as a dense layer, the plainest first."""
    return followed_to(graph, var, "dot_general", _readings)


def is_layer(graph: Graph, var: Var) -> bool:
    return any(layers_at(graph, var))
