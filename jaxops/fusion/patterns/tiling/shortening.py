"""Runs a region's steps on some of its rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.dispatch.sharding import varying_along, varying_axes
from jaxops.fusion.patterns.tiling.flat import Flat, OwnRule
from jaxops.fusion.patterns.tiling.links import for_fewer_rows
from jaxops.fusion.patterns.tiling.rows import RowAxis
from jaxops.ir import jaxprs
from jaxops.ir.graph import UnlikeError
from jaxops.ir.jaxprs import Equation, Program, Var, live_equations


@dataclasses.dataclass(frozen=True)
class RowShape:
    """A variable's shape, with a dimension of its own for each axis of rows."""

    shape: tuple[int, ...]
    labels: tuple[int | None, ...]
    starts: tuple[int, ...]
    dims: tuple[int, ...]  # The variable's dimension that each is a part of.

    @classmethod
    def of(cls, var: Var, axes: Sequence[RowAxis]) -> "RowShape":
        cuts = sorted((cut, label) for label, rows in enumerate(axes) if (cut := rows.cut_of(var)))
        parts: list[tuple[Any, ...]] = []
        for dim, size in enumerate(var.aval.shape):
            done = 1
            for cut, label in (each for each in cuts if each[0].dim == dim):
                parts += [(cut.outer // done, None, 0, dim)] * (cut.outer > done)
                parts.append((cut.extent, label, cut.start, dim))
                done = cut.outer * cut.extent
            parts += [(size // done, None, 0, dim)] * (size > done or done == 1)
        return cls(*(tuple(part[field] for part in parts) for field in range(4)))

    def with_rows(self, counts: Sequence[int]) -> list[int]:
        return [
            size if label is None else counts[label]
            for size, label in zip(self.shape, self.labels, strict=True)
        ]

    def folded(self, counts: Sequence[int]) -> list[int]:
        sizes = list(zip(self.dims, self.with_rows(counts), strict=True))
        return [math.prod(size for own, size in sizes if own == dim) for dim in dict.fromkeys(self.dims)]


def _alike(arrays: Sequence[Any], *others: Any) -> list[Any]:
    axes = varying_axes(*arrays, *others)
    return [varying_along(array, axes) for array in arrays]


@dataclasses.dataclass(frozen=True)
class Shortened:
    axes: Sequence[RowAxis]
    positions: Sequence[Array]  # Of the rows that it runs on, along each axis.

    def shape_of(self, var: Var) -> list[int]:
        return RowShape.of(var, self.axes).folded([len(each) for each in self.positions])

    def run(self, flat: Flat, inputs: Sequence[Any], wanted: slice = slice(None)) -> list[Any]:
        program = flat.program
        results = program.outvars[wanted]
        consts = [
            self._rows_of(jnp.asarray(x), RowShape.of(var, self.axes))
            for var, x in zip(program.constvars, program.consts, strict=True)
        ]
        part = Program(
            program.constvars, consts, program.invars, live_equations(program.eqns, results), results
        )
        return jaxprs.evaluate(part, inputs, functools.partial(self._step, flat), keeps_mesh=False)

    def _rows_of(self, array: Array, unfolded: RowShape) -> Array:
        """Of an array that the steps make from nothing."""
        array = array.reshape(unfolded.shape)
        for dim, (label, start) in enumerate(zip(unfolded.labels, unfolded.starts, strict=True)):
            if label is not None:
                array = jnp.take(array, self.positions[label] + start, dim, mode="clip")
        return array.reshape(unfolded.folded([len(each) for each in self.positions]))

    def _iota(self, eqn: Equation) -> Array:
        out, dim = eqn.outvars[0], eqn.params["dimension"]
        whole = RowShape.of(out, self.axes)
        own = [place for place, each in enumerate(whole.dims) if each == dim]
        along = RowShape(*(tuple(field[place] for place in own) for field in dataclasses.astuple(whole)))
        counted = self._rows_of(lax.iota(out.aval.dtype, out.aval.shape[dim]), along)
        return lax.broadcast_in_dim(counted, self.shape_of(out), [dim])

    def _without_padding(self, eqn: Equation, array: Array) -> Array:
        """A row that the slice drops gets no gradient, even if it isn't finite."""
        for rows, positions in zip(self.axes, self.positions, strict=True):
            cut = rows.cut_of(eqn.outvars[0])
            if cut and not cut.has_all(rows.count) and cut.outer == cut.inner == 1:
                is_kept = (positions >= -cut.start) & (positions < cut.extent - cut.start)
                spread = lax.broadcast_in_dim(is_kept, array.shape, [cut.dim])
                array = jnp.where(spread, array, lax.stop_gradient(array))
        return array

    def _step(self, flat: Flat, eqn: Equation, inputs: list[Any]) -> list[Any]:
        if rule := flat.rules.get(eqn):
            return self._with_rule(rule, eqn)(_alike(inputs, *self.positions), self.positions)
        if eqn.primitive.name == "iota":
            return [self._iota(eqn)]
        if eqn.primitive.name == "slice":
            inputs = [self._without_padding(eqn, *inputs)]
        cut_dims = [cut.dim for rows in self.axes if (cut := rows.cut_of(eqn.invars[0]))]
        changes = for_fewer_rows(eqn, cut_dims, jnp.shape(inputs[0]), self.shape_of(eqn.outvars[0]))
        return jaxprs.bind(eqn, _alike(inputs), **changes)

    def _with_rule(self, rule: OwnRule, step: Equation) -> Any:
        axes, count = self.axes, len(step.outvars)

        def run(flat: Flat, inputs: Sequence[Any], positions: Sequence[Array], wanted: slice) -> list[Any]:
            return _alike(Shortened(axes, positions).run(flat, inputs, wanted), *positions)

        def derivative() -> Flat:
            try:
                for rows in axes:
                    rows.follow_derivative(rule, step)
            except UnlikeError as error:
                raise NotImplementedError(
                    f"this tiled region has no second derivative: {error}. Give autocast full=['tiled']."
                ) from None
            return rule.derivative

        def primal(inputs: list[Any], positions: Sequence[Array]) -> list[Any]:
            return run(rule.body, inputs, positions, slice(None))

        def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
            (inputs, positions), seeds = primals, [tangents[0][place] for place in rule.varied]
            found = run(derivative(), [*inputs, *seeds], positions, slice(None))
            derived = dict(zip(rule.floats, found[count:], strict=True))
            zeros = functools.partial(jax.custom_derivatives.zero_from_primal, symbolic_zeros=True)
            return found[:count], [
                derived[i] if i in derived else zeros(x) for i, x in enumerate(found[:count])
            ]

        def forward(inputs: list[Any], positions: Sequence[Array]) -> Any:
            unused = [None] * len(rule.floats)
            return run(derivative(), [*inputs, *unused], positions, slice(count)), (inputs, positions)

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            (inputs, positions), seeds = saved, [cotangents[place] for place in rule.floats]
            found = run(rule.derivative, [*inputs, *seeds], positions, slice(count, None))
            derived = dict(zip(rule.varied, found, strict=True))
            return [derived.get(place) for place in range(len(inputs))], None

        if rule.is_reverse:
            (function := jax.custom_vjp(primal)).defvjp(forward, backward)
            return function
        (other := jax.custom_jvp(primal)).defjvp(jvp)
        return other
