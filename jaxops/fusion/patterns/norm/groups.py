"""A batch, group or instance norm, whose features aren't last, with the sum and activation after it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.fusion.pattern import Autocast, Match, with_terms
from jaxops.fusion.patterns.linear.activations import Activations
from jaxops.fusion.patterns.norm.call import evaluated
from jaxops.fusion.patterns.norm.polynomials import Polynomial, monomial
from jaxops.fusion.patterns.norm.reader import MEAN, SQUARES, Expression, NormReader
from jaxops.ir.arranging import arranged, refined
from jaxops.ir.axes import VIEWS, Layout, after
from jaxops.ir.graph import UnlikeError, is_float_cast, is_rounding
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.terms import Bindings, Term
from jaxops.ops.group_norm.rule import BatchNorm, GroupNorm
from jaxops.ops.group_norm.stages import Grouped

_MOST_STEPS_BETWEEN = 4
_MOMENTS = {monomial(), monomial((MEAN, 1)), monomial((MEAN, 2)), monomial((SQUARES, 1))}


@dataclasses.dataclass(frozen=True)
class _GroupNormCall:
    op: GroupNorm
    x: Layout
    own: Layout  # As the op has x.
    of_statistics: Layout
    out: Layout
    parameters: dict[str, Polynomial]
    terms: list[Term]
    # What else the program does with the mean and the variance, such as keep running averages.
    statistics: dict[str, tuple[Var, Expression]]

    def _statistic(self, found: Arrays, var: Var, value: Expression) -> Array:
        mean, variance, terms = found["mean"], found["variance"], value.polynomial.terms
        squares, squared_mean = (terms.get(monomial(each), 0) for each in ((SQUARES, 1), (MEAN, 2)))
        # The mean of the squares is the variance plus the squared mean, which mostly cancels.
        both = 0 if math.isclose(squares, -squared_mean, rel_tol=1e-6) else squares + squared_mean
        parts = [(squares, variance), (terms.get(monomial((MEAN, 1)), 0), mean), (both, mean * mean)]
        total = sum(
            (factor * each for factor, each in parts if factor), jnp.full_like(mean, terms.get(monomial(), 0))
        )
        return jnp.broadcast_to(arranged(total, self.of_statistics, value.layout), var.aval.shape).astype(
            var.aval.dtype
        )

    def run(self, known: Bindings, autocast: Autocast, operands: Arrays) -> Arrays:
        op, channels = self.op, Layout(self.own.dims[-1:])
        arrays = {
            name: arranged(array, self.x if name == "x" else self.out, self.own)
            for name, array in operands.items()
        }
        for name, polynomial in self.parameters.items():
            arrays[name] = jnp.broadcast_to(
                evaluated(polynomial, self.terms, known, channels), channels.shape
            )
        if autocast.casts and not op.out_dtype_is_explicit:
            op = dataclasses.replace(
                op, out_dtype=autocast.dtype("mul", autocast.dtype("rsqrt", "x"), *autocast.floats)
            )
        if autocast.casts and autocast.dtype("conv_general_dilated") == BFLOAT16:
            op = dataclasses.replace(op, copy_dtype=BFLOAT16)
        found = autocast.apply(op, arrays)
        results = {name: self._statistic(found, *each) for name, each in self.statistics.items()}
        return results | {"out": arranged(found["out"], self.own, self.out)}


def _layouts(reader: NormReader, out: Layout, terms: Sequence[Term]) -> tuple[Layout, Layout, int]:
    """As the op has x and its statistics, and how many axes of rows it has."""
    spanned = Layout(tuple(term.axes for term in terms))
    if not (pair := refined(out, Layout((reader.features,)), spanned)):
        raise UnlikeError(reader.root, "its scale and its groups divide the channels in different ways")
    axes, features, varied = pair[0].axes, set(pair[1].axes), set(pair[2].axes)
    groups = tuple(axis for axis in axes if axis in varied and axis not in features)
    within = tuple(axis for axis in axes if axis in varied and axis in features)
    kept = [axis for axis in axes if axis not in features]
    if not varied and kept:  # The last axis that keeps its own statistics stands for the channels.
        groups = (kept[-1],)
        within = tuple(
            axis
            for axis in axes[axes.index(kept[-1]) + 1 :]
            if axis in pair[0].dims[-1] and kept[-1] in pair[0].dims[-1]
        )
    if any(axis.is_sharded for axis in groups + within):
        raise UnlikeError(reader.root, "its channels are sharded, and the op would gather them")
    examples = [(axis,) for axis in kept if axis not in groups]
    rows = [(axis,) for axis in axes if axis in features and axis not in within]
    return Layout((*examples, *rows, groups + within)), Layout((*examples, groups)), len(rows)


def _statistics(reader: NormReader, steps: Sequence[Equation]) -> dict[str, tuple[Var, Expression]]:
    graph, own = reader.graph, set(steps)
    shared = (
        var
        for step in steps[:-1]
        if (var := step.outvars[0]) in graph.outputs or not own.issuperset(graph.users(var))
    )
    moments = (var for var in shared if reader.known[var].polynomial.terms.keys() <= _MOMENTS)
    return {f"statistic{place}": (var, reader.known[var]) for place, var in enumerate(moments)}


def _after_views(reader: NormReader, var: Var, layout: Layout) -> tuple[list[Equation], Var, Layout]:
    steps: list[Equation] = []
    while len(users := reader.graph.users(var)) == 1 and len(steps) < _MOST_STEPS_BETWEEN:
        moved = (
            layout
            if is_float_cast(users[0])
            else after(users[0], layout)
            if users[0].primitive.name in VIEWS
            else None
        )
        if not moved or moved.is_broadcast:
            break
        steps, var, layout = [*steps, users[0]], users[0].outvars[0], moved
    return steps, var, layout


def _endings(reader: NormReader, out: Var) -> Iterator[tuple[list[Equation], Layout, Var | None, str | None]]:
    """More steps, their layout, and any residual and activation among them. The longest come first."""
    graph = reader.graph
    views, var, layout = _after_views(reader, out, reader.known[out].layout)
    sums: list[tuple[list[Equation], Var, Var | None]] = [(views, var, None)]
    for add in graph.users(var, "add")[:1]:
        other = add.invars[add.invars[0] is var]
        if (
            other is not var
            and other.aval.shape == var.aval.shape
            and not graph.maker(other, "broadcast_in_dim")
        ):
            sums.insert(0, ([*views, add], add.outvars[0], graph.unwidened(other)))
    for steps, z, residual in sums:
        for activation in graph.analysis(Activations).starting_at(z):
            yield [*steps, *activation.steps], layout, residual, activation.name
        if residual is not None:
            yield steps, layout, residual, None
    yield [], reader.known[out].layout, None, None


def grouped_matches(
    reader: NormReader, out: Var, steps: list[Equation], affine: dict[str, Polynomial]
) -> Iterator[Match]:
    assert reader.radicand
    if (epsilon := reader.radicand.epsilon.number) is None:
        raise UnlikeError(reader.root, "a batch or group norm's epsilon must be a constant")
    symbols = set().union(*(each.symbols for each in affine.values()))
    terms = [term for term in reader.terms if term in symbols]
    own, of_statistics, row_rank = _layouts(reader, reader.known[out].layout, terms)
    if not row_rank or not all(isinstance(size, int) for size in own.shape):
        raise UnlikeError(
            reader.root, "its scale has a value for each element that it normalises, or a size is symbolic"
        )
    statistics, groups = _statistics(reader, steps), of_statistics.shape[-1]
    kind = BatchNorm if len(of_statistics.dims) == 1 and groups == own.shape[-1] else GroupNorm
    for more, layout, residual, activation in _endings(reader, out):
        every = [*steps, *more]
        end = every[-1].outvars[0]
        op = kind(
            norm=Grouped(groups=groups, row_rank=row_rank, epsilon=epsilon, activation=activation),
            results=("out", *("mean", "variance") * bool(statistics)),
            out_dtype=end.aval.dtype,
            out_dtype_is_explicit=end.aval.dtype != FLOAT32,
        )
        call = _GroupNormCall(op, reader.x.layout, own, of_statistics, layout, affine, terms, statistics)
        yield Match(
            steps=every,
            **with_terms(
                {"x": reader.x.var} | ({} if residual is None else {"residual": residual}), terms, call.run
            ),
            results={"out": end} | {name: var for name, (var, _) in statistics.items()},
            absorbs=(kind.name,),
            is_optional=bool(more) or is_rounding(steps[-1]),
            skips_rounding=any(step.outvars[0].aval.dtype != FLOAT32 for step in every[:-1])
            or bool(reader.rounded_sums & symbols),
            activation=activation,
            bias="bias" in affine,
        )
