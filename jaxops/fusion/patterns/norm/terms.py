"""Walks back through arithmetic, keeping track of which axis is which across broadcasts and transposes."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.ir.jaxprs import Equation, SourceAxes, Var

_MOST_VIEWS, _DEEPEST_CONSTANT = 10, 6
_VIEWS = ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze", "transpose")
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "gt": operator.gt,
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "pvary", "reshape"), lambda value: value),
}


class Term(NamedTuple):
    var: Var
    labels: SourceAxes  # For each of its axes, which axis of the walk's start that is. None if its size is 1.
    steps: tuple[Equation, ...] = ()  # Those between it and the start.

    @classmethod
    def start(cls, var: Var) -> "Term":
        return cls(var, tuple(None if size == 1 else axis for axis, size in enumerate(var.aval.shape)))

    @property
    def spanned(self) -> tuple[int, ...]:
        return tuple(label for label in self.labels if label is not None)

    def through(self, eqn: Equation, var: Var, labels: Any) -> "Term":
        """The term for an input of the equation that makes this one."""
        kept = (None if size == 1 else label for label, size in zip(labels, var.aval.shape, strict=True))
        return Term(var, tuple(kept), (*self.steps, eqn))


def is_rounding(eqn: Equation) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    return eqn.params["new_dtype"] not in (eqn.invars[0].aval.dtype, np.float32)


def _viewed_labels(term: Term, view: Equation) -> Any:
    """Those of the view's input, or None if it does more than move axes and cast floats."""
    name, params, source = view.primitive.name, view.params, view.invars[0]
    if len(view.invars) > 1 or not fits_our_ops(source):
        return None
    if name == "broadcast_in_dim":
        return [term.labels[axis] for axis in params["broadcast_dimensions"]]
    if name == "transpose":
        return [term.labels[params["permutation"].index(axis)] for axis in range(len(term.labels))]
    before, after = ([size for size in var.aval.shape if size != 1] for var in (source, term.var))
    if before != after or (params.get("dimensions") is not None and name == "reshape"):
        return None
    spanned = iter(term.spanned)
    return [None if size == 1 else next(spanned) for size in source.aval.shape]


def unviewed(graph: Graph, term: Term, roundings: bool = False, views: tuple[str, ...] = _VIEWS) -> Term:
    """Before the steps that only move or widen it, and with `roundings` also those that narrow it."""
    for _ in range(_MOST_VIEWS):
        view = graph.maker(term.var, *views)
        if view is None or graph.rule_around(view) or (is_rounding(view) and not roundings):
            break
        if (labels := _viewed_labels(term, view)) is None:
            break
        term = term.through(view, view.invars[0], labels)
    return term


def are_equal(graph: Graph, a: Term, b: Term) -> bool:
    a, b = unviewed(graph, a), unviewed(graph, b)
    return a.var is b.var and a.labels == b.labels


def inputs(graph: Graph, term: Term, *primitives: str) -> list[Term]:
    """Of the elementwise step behind its views, if that is one of these. It is the last of their `steps`."""
    term = unviewed(graph, term, roundings=True)
    if (eqn := graph.maker(term.var, *primitives)) is None:
        return []
    if any(var.aval.ndim not in (0, len(term.labels)) for var in eqn.invars):
        return []  # Under vmap, a psum drops axes.
    return [term.through(eqn, var, term.labels if var.aval.shape else ()) for var in eqn.invars]


def constant(graph: Graph, var: Var, depth: int = _DEEPEST_CONSTANT) -> float | None:
    """The value of every element, if that is known and the same."""
    if isinstance(var, Literal):
        return None if np.shape(var.val) or np.iscomplexobj(var.val) else float(var.val)
    if not depth or (eqn := graph.maker(var, *_FOLDS)) is None:
        return None
    values = []
    for each in eqn.invars:
        if (value := constant(graph, each, depth - 1)) is None:
            return None
        values.append(value)
    if not (fits_our_ops(var) or var.aval.dtype == bool) or len(values) > 2:
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(_FOLDS[eqn.primitive.name](*values)).astype(var.aval.dtype))


def beside_constant(graph: Graph, term: Term, primitive: str) -> tuple[Term, float] | None:
    """The two inputs of a commutative step, if one is a constant."""
    pair = inputs(graph, term, primitive)
    for varying, other in zip(pair, reversed(pair), strict=True):
        if (value := constant(graph, other.var)) is not None:
            return varying, value
    return None


def raised(graph: Graph, term: Term, exponent: float) -> Term | None:
    """The base, if the term is that to this power."""
    named = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "div"}[exponent]
    if not (found := inputs(graph, term, named, "pow", "integer_pow")):
        return None
    eqn = found[0].steps[-1]
    if eqn.primitive.name == "div":
        return found[1] if constant(graph, found[0].var) == 1 else None
    if eqn.primitive.name == named:
        return found[0]
    power = constant(graph, found[1].var) if eqn.primitive.name == "pow" else eqn.params["y"]
    return found[0] if power == exponent else None
