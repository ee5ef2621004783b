"""Walks back from a variable whose axes have names, through the steps that change none of its values."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.ir import elementwise
from jaxops.ir.arranging import arranged
from jaxops.ir.axes import MOVES, VIEWS, Axes, Layout, before, overlap
from jaxops.ir.constants import laid_out
from jaxops.ir.graph import Graph, is_widening
from jaxops.ir.jaxprs import Equation, Var

TRANSPARENT = (*VIEWS, "convert_element_type")
_MOST_VIEWS, _DEEPEST = 16, 6
Bindings = Mapping[Var, Array]


class Term:
    """Two are equal if they are views of one variable, along the same axes, or are the same number."""

    def __init__(self, graph: Graph, var: Var, layout: Layout, depth: int = _DEEPEST) -> None:
        self.graph, self.var, self.layout, self._depth = graph, var, layout, depth

    @functools.cached_property
    def _identity(self) -> Any:
        return (id(self.source.var), self.source.layout.dims) if self.number is None else self.number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def dtype(self) -> np.dtype:
        return self.var.aval.dtype

    @functools.cached_property
    def number(self) -> float | None:
        return self.graph.number(self.var)

    def sources(self, steps: Collection[str] = TRANSPARENT) -> Iterator["Term"]:
        """Itself, what it is a view or a widened copy of, and so on back."""
        term = self
        for _ in range(_MOST_VIEWS):
            yield term
            if (eqn := self.graph.skippable(term.var, *steps)) is None:
                return
            if (layout := term.layout if is_widening(eqn) else before(eqn, term.layout)) is None:
                return
            term = Term(self.graph, eqn.invars[0], layout, self._depth)

    @functools.cached_property
    def source(self) -> "Term":
        return list(self.sources())[-1]

    @functools.cached_property
    def _made(self) -> tuple[Equation | None, Layout]:
        *_, term = self.source.sources((*MOVES, *TRANSPARENT))
        eqn = self.graph.skippable(term.var)
        return eqn if eqn and elementwise.is_computable(eqn) else None, term.layout

    @property
    def step(self) -> Equation | None:
        """The elementwise step behind its views and slices, if there is one."""
        return self._made[0]

    @property
    def name(self) -> str:
        return self.step.primitive.name if self.step else ""

    @functools.cached_property
    def inputs(self) -> list["Term"]:
        step, layout = self._made
        return (
            [Term(self.graph, var, layout.of_input(var), self._depth - 1) for var in step.invars]
            if step
            else []
        )

    @functools.cached_property
    def _fewer_axes(self) -> Axes | None:
        """If it is computed from arrays that are all broadcast along some of its axes: the others."""
        own = self.source.layout.axes
        if self._depth <= 0 or not self.step:
            return None
        unseen = set(own)
        for term in self.inputs:
            unseen = {axis for axis in unseen if not overlap([axis], term.axes)}
            if not unseen:
                return None
        return tuple(axis for axis in own if axis not in unseen)

    @property
    def axes(self) -> Axes:
        """Those that its values may vary along."""
        if self.number is not None:
            return ()
        return self.source.layout.axes if self._fewer_axes is None else self._fewer_axes

    def spans(self, axes: Iterable[Any]) -> bool:
        return overlap(self.axes, axes)

    @property
    def operands(self) -> list[Var]:
        """What `evaluated` needs."""
        if self.number is not None:
            return []
        if self._fewer_axes is None:
            return [self.source.var]
        return [var for term in self.inputs for var in term.operands]

    def arranged(self, array: Array, target: Layout) -> Array:
        """Given its variable's array."""
        return arranged(array, self.layout, target)

    def evaluated(self, known: Bindings, target: Layout) -> Array:
        """It has the size 1 along each dimension that it doesn't span. A float may have another width."""
        if (scalar := self.graph.constants.scalar(self.var)) is not None:
            return jnp.full([1] * len(target.dims), scalar, self.dtype)
        if self._fewer_axes is None:
            return arranged(jnp.asarray(known[self.source.var]), self.source.layout, target)
        inputs = [term.evaluated(known, target).astype(term.dtype) for term in self.inputs]
        return elementwise.computed(self.step, inputs, jnp)

    def folded(self, target: Layout) -> np.ndarray | None:
        """Likewise, if it is a constant that is cheap to make. The target must have all its axes."""
        array = self.graph.constants.array(self.var)
        return None if array is None else arranged(array, laid_out(array, self.layout), target)
