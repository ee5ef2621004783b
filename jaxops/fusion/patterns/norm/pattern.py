"""RMS and layer norms, with their scale and bias, a cast after them and a residual sum before."""

import dataclasses
import functools
from collections.abc import Iterator

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.pattern import Match, Miss, Pattern, with_terms
from jaxops.fusion.patterns.linear.activations import FUNCTIONS
from jaxops.fusion.patterns.norm.call import NormCall
from jaxops.fusion.patterns.norm.groups import grouped_matches
from jaxops.fusion.patterns.norm.polynomials import ONE, ZERO, Polynomial, monomial
from jaxops.fusion.patterns.norm.reader import MEAN, OWN, RSTD, NormReader, X, inputs_of
from jaxops.ir.arranging import refined
from jaxops.ir.axes import VIEWS, Axes, Layout, overlap, size_of
from jaxops.ir.graph import Graph, UnlikeError, fits_our_ops, is_rounding, is_widening, why_unfit
from jaxops.ir.jaxprs import Equation, Var
from jaxops.ir.roots import ROOTS, Root, root_at
from jaxops.ir.terms import Term
from jaxops.ops.norm.rule import LayerNorm, Norm, RmsNorm


def _affine(reader: NormReader, var: Var) -> dict[str, Polynomial] | None:
    """If it is the norm times a scale, plus a bias: those that it has."""
    assert reader.radicand
    layout, polynomial = reader.known[var]
    parts = polynomial.by_powers_of(OWN)
    scale, bias = parts.pop(monomial((X, 1), (RSTD, 1)), None), parts.pop(monomial(), None)
    shift = parts.pop(monomial((MEAN, 1), (RSTD, 1)), ZERO)
    if not scale or parts or layout.is_broadcast or not shift.is_close(scale.times(-reader.radicand.centres)):
        return None
    return ({} if scale.is_close(ONE) else {"scale": scale}) | ({"bias": bias} if bias else {})


def _with_features_last(reader: NormReader, out: Layout) -> tuple[Layout, Axes] | None:
    """The result's layout or else the input's, and its features."""
    for layout in (out, reader.x.layout):
        own, features = refined(layout, Layout((reader.features,))) or (layout, Layout(()))
        last = own.axes[len(own.axes) - len(features.axes) :]
        if last and set(last) == set(features.axes):
            return own, last
    return None


def _rows(reader: NormReader, out: Layout) -> Layout:
    """With the features made one."""
    if not (found := _with_features_last(reader, out)):
        own = reader.x.layout
        places = [place for place, dim in enumerate(own.dims) if overlap(dim, reader.features)]
        raise UnlikeError(reader.root, f"it normalises the axes {places} of {list(own.shape)}, not the last")
    own, last = found
    if any(axis.is_sharded for axis in last):
        raise UnlikeError(reader.root, "the axis that it normalises is sharded, and the op would gather it")
    first = next(place for place, dim in enumerate(own.dims) if last[0] in dim)
    rest = tuple(axis for axis in own.dims[first] if axis not in last)
    return Layout((*own.dims[:first], *([rest] if rest else []), last))


def _steps(reader: NormReader, out: Var) -> list[Equation]:
    """Without the views and widened copies of x, which others may use."""
    graph, copies, steps = reader.graph, {reader.x.var}, []
    for eqn in graph.leading_to([out], lambda var: var in reader.known and var is not reader.x.var):
        if (eqn.primitive.name in VIEWS or is_widening(eqn)) and eqn.invars[0] in copies:
            copies.add(eqn.outvars[0])
        else:
            steps.append(eqn)
    return steps


def _is_residual_sum(graph: Graph, add: Equation) -> bool:
    """A bias belongs to its product or its norm, and XLA needn't write out a broadcast."""
    out = add.outvars[0]
    return out not in graph.analysis(_normalised) and all(
        var.aval.shape == out.aval.shape and not graph.maker(var, "broadcast_in_dim") for var in add.invars
    )


def _matches(
    kind: type[Norm], reader: NormReader, out: Var, affine: dict[str, Polynomial], is_later: bool
) -> Iterator[Match]:
    assert reader.radicand
    graph, x, layout, epsilon = reader.graph, reader.x, reader.known[out].layout, reader.radicand.epsilon
    rows, steps = _rows(reader, layout), _steps(reader, out)
    ends_in_cast = is_rounding(steps[-1])
    # A program in 16 bits rounds to its input's dtype as a matter of course. Any other cast is deliberate.
    narrow = {step.outvars[0].aval.dtype for step in steps[: len(steps) - ends_in_cast]} - {FLOAT32}
    if others := narrow - {x.dtype}:
        raise UnlikeError(
            reader.root, f"it rounds to {min(map(str, others))} on the way, and its input is {x.dtype}"
        )
    if any(isinstance(each, Term) and each.axes for each in epsilon.symbols):
        raise UnlikeError(reader.root, "epsilon has several values: make it one number")
    parameters = ({} if is_later else affine) | ({"epsilon": epsilon} if epsilon.symbols else {})
    symbols = set().union(epsilon.symbols, *(each.symbols for each in affine.values()))
    terms = [term for term in reader.terms if term in symbols]
    op = kind(epsilon=epsilon.number or 0.0, out_dtype=out.aval.dtype, out_dtype_is_explicit=ends_in_cast)
    widens = x.dtype != FLOAT32 and reader.root.invars[0].aval.dtype == FLOAT32
    call = NormCall(op, x.layout, rows, layout, parameters, affine if is_later else {}, terms, widens)
    match = Match(
        steps=steps,
        **with_terms({"x": x.var}, terms, call.run),
        results={"out": out},
        absorbs=(kind.name,),
        is_optional=ends_in_cast,
        skips_rounding=bool(narrow or reader.rounded_sums & symbols),
        bias="bias" in parameters,
    )
    # A residual sum is made, and its gradients are added and cast, in the norm's own passes over memory.
    add = graph.maker(x.var, "add")
    is_in_place = x.layout.axes == rows.axes and size_of(rows.axes) != rows.shape[-1]
    if add and is_in_place and _is_residual_sum(graph, add):
        addends = dict(zip(("x", "residual"), map(graph.unwidened, add.invars), strict=True))
        op = dataclasses.replace(op, results=("out", "sum"), sum_dtype=x.dtype)
        call = dataclasses.replace(
            call, op=op, widens_term=any(var.aval.dtype != x.dtype for var in addends.values())
        )
        yield dataclasses.replace(
            match,
            steps=(add, *steps),
            **with_terms(addends, terms, call.run),
            results={"out": out, "sum": x.var},
            is_optional=True,
            skips_rounding=match.skips_rounding or x.dtype != FLOAT32,
        )
    yield match


def _is_grouped(reader: NormReader) -> bool:
    return reader.is_centred and not _with_features_last(reader, reader.x.layout)


def _results(graph: Graph, reader: NormReader) -> list[tuple[Var, dict[str, Polynomial], bool]]:
    """The longest first. Only if none has the op's own scale and bias, the shortest of the others."""
    own: list[tuple[Var, dict[str, Polynomial], bool]] = []
    others = own.copy()
    for var in list(reader.known)[1:] if reader.radicand else ():
        eqn: Equation = graph.maker(var)
        if (
            not (eqn.primitive.name in VIEWS or is_widening(eqn))
            and (affine := _affine(reader, var)) is not None
        ):
            has_rows = not _is_grouped(reader) and any(
                isinstance(s, Term) and s.spans(reader.rows) for each in affine.values() for s in each.symbols
            )
            (others if has_rows else own).append((var, affine, has_rows))
    return own[::-1] or others[:1]


def _why_no_norm(reader: NormReader, root: Root) -> Miss:
    graph, at = reader.graph, reader.root
    goal = root.division.outvars if reader.radicand else at.invars
    near = graph.leading_to(goal, lambda var: graph.place_of(var) > graph.place_of(reader.x.var))
    step = next((eqn for eqn in reader.strangers if eqn in near), None)
    if not reader.radicand and step is None:
        return Miss(at, "what is under the root is not a variance or a mean square, plus epsilon")
    if step is None or step is root.division:
        later = graph.following(at.outvars, lambda var: graph.maker(var) in near)
        if added := next((eqn for eqn in later if eqn in near and eqn.primitive.name == "add"), None):
            return Miss(added, "epsilon is added after the square root, and the op adds it before")
        return Miss(at, "the variance is not that of the array that it divides")
    if step.primitive.name == "reduce_sum":
        return Miss(step, "a sum is not over the axes that it normalises, or their size is symbolic")
    return Miss(step, f"{step.primitive.name} changes the mean or the variance, where only one epsilon may")


def _readers(graph: Graph, eqn: Equation) -> tuple[Root | None, list[NormReader]]:
    """Up to the first that finds a norm."""
    readers: list[NormReader] = []
    for x, features in inputs_of(graph, root) if (root := graph.analysis(root_at, eqn)) else ():
        readers.append(reader := NormReader(x, features, eqn))
        if graph.analysis(_results, reader):
            return root, [reader]
    return root, readers


def _normalised(graph: Graph) -> set[Var]:
    roots = (eqn for eqn in graph.equations if eqn.primitive.name in ROOTS)
    readers = (reader for eqn in roots for reader in graph.analysis(_readers, eqn)[1])
    return {var for reader in readers for var, _, _ in graph.analysis(_results, reader)}


def _find(kind: type[Norm], graph: Graph, eqn: Equation) -> Iterator[Match | Miss]:
    root, readers = graph.analysis(_readers, eqn)
    if not root or kind.centres != any(reader.is_centred for reader in readers[:1]):
        return
    if not fits_our_ops(eqn.outvars[0]):
        raise UnlikeError(eqn, why_unfit(eqn.outvars[0]))
    if not readers:
        raise UnlikeError(eqn, "the sum under the root is not of squares")
    results = graph.analysis(_results, reader := readers[0])
    for place, result in enumerate(results, 1):
        try:
            # Only the shortest reading is a near miss. What follows a norm needn't be a scale or a bias.
            out, affine, _ = result
            is_grouped = _is_grouped(reader) and not _with_features_last(reader, reader.known[out].layout)
            for match in (
                grouped_matches(reader, out, _steps(reader, out), affine)
                if is_grouped
                else _matches(kind, reader, *result)
            ):
                yield match if place == len(results) else dataclasses.replace(match, is_optional=True)
        except UnlikeError:
            if place == len(results):
                raise
    if not results:
        if not _is_grouped(reader):
            _rows(reader, reader.x.layout)
        yield _why_no_norm(reader, root)


PATTERNS = [
    Pattern(kind.name, functools.partial(_find, kind), FUNCTIONS, ROOTS) for kind in (LayerNorm, RmsNorm)
]
