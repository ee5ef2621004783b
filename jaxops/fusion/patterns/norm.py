"""RMS and layer norms, with their scale and bias, a cast after them and a residual sum before."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.dtypes import FLOAT32
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.parts import norms
from jaxops.fusion.parts.moments import UnlikeError
from jaxops.fusion.parts.terms import Term, beside_constant, is_rounding, unviewed
from jaxops.fusion.pattern import Autocast, Match, Miss, Pattern
from jaxops.jaxprs import Equation, Var
from jaxops.ops.norm.rule import LayerNorm, Norm, RmsNorm


@dataclasses.dataclass(frozen=True)
class _Call:
    op: Norm  # In the dtypes of the program.
    order: tuple[int, ...]  # Puts x's axes as the result has them.
    rows: tuple[int, ...]
    shape: tuple[int, ...]
    is_widened: bool  # Whether the program casts x to float32.

    def _typed(self, autocast: Autocast, operands: Arrays) -> Norm:
        op, inputs = self.op, [name for name in ("x", "residual") if name in operands]
        if not autocast.casts:
            return op
        total = autocast.dtype("add", *inputs)
        root = autocast.dtype("rsqrt", FLOAT32 if self.is_widened else total)
        op = dataclasses.replace(op, sum_dtype=op.sum_dtype and total)
        if op.out_dtype_is_explicit:
            return op
        dtype = autocast.dtype("mul", root, *operands)
        widens = autocast.has_wide_cotangent and op.out_dtype == FLOAT32
        return dataclasses.replace(op, out_dtype=dtype, widens_out=widens)

    def run(self, autocast: Autocast, operands: Arrays) -> Arrays:
        flat = (*self.rows, math.prod(self.shape[len(self.rows) :]))
        arrays = {
            name: lax.reshape(lax.transpose(array, self.order), flat)
            if name in ("x", "residual")
            else array.ravel()
            for name, array in operands.items()
        }
        results = autocast.apply(self._typed(autocast, operands), arrays)
        return {name: lax.reshape(result, self.shape) for name, result in results.items()}


class _Index:
    """What both patterns ask of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.places = {eqn: place for place, eqn in enumerate(graph.equations)}
        self.has_roots = any(eqn.primitive.name in ("rsqrt", "sqrt", "pow") for eqn in graph.equations)
        self.quotients = functools.cache(lambda var: norms.quotients(graph, Term.start(var)))


def _parameters(
    graph: Graph, quotient: norms.Quotient, features: tuple[int, ...]
) -> tuple[dict[str, Var], float] | None:
    """And the scale's offset. None if one of them isn't a vector of the features."""
    terms, offset = {"scale": quotient.scale, "bias": quotient.bias}, 0.0
    if quotient.scale and (shifted := beside_constant(graph, quotient.scale, "add")):
        skipped = shifted[0].steps[len(quotient.scale.steps) :]
        is_free = not any(is_rounding(step) or graph.why_kept(step) for step in skipped)
        if is_free and shifted[0].var.aval.dtype == FLOAT32 and math.isfinite(shifted[1]):
            terms["scale"], offset = shifted
    vectors = {name: norms.vector(graph, term, features) for name, term in terms.items() if term}
    found = {name: each.var for name, each in vectors.items() if each and fits_our_ops(each.var)}
    return (found, offset) if len(found) == len(vectors) else None


def _why_unsuited(norm: norms.Normalised, out: Term) -> str | None:
    if norm.features != out.spanned[-len(norm.features) :]:
        return f"it normalises the axes {list(norm.features)} of {list(out.var.aval.shape)}, not the last"
    if any(out.var.aval.sharding.spec[axis] is not None for axis in norm.features):
        return "the axis that it normalises is sharded, and the op would gather it"
    if unfit := [var.aval for step in norm.steps for var in step.outvars if not fits_our_ops(var)]:
        return f"fusion takes no {unfit[0].str_short()}"
    return None


def _with_residual(graph: Graph, match: Match, call: _Call) -> Iterator[Match]:
    """The sum is then made, and its gradients are added and cast, in the norm's own passes over memory."""
    total = match.operands["x"]
    if not (add := graph.maker(total, "add")) or call.order != tuple(range(len(call.shape))):
        return
    x, residual = add.invars
    # A bias belongs to its product, and XLA needn't write out a broadcast.
    is_whole = all(
        var.aval.shape == call.shape and not graph.maker(var, "broadcast_in_dim") for var in add.invars
    )
    if is_whole and math.prod(call.rows) != 1:
        op = dataclasses.replace(call.op, results=("out", "sum"), sum_dtype=total.aval.dtype)
        yield dataclasses.replace(
            match,
            steps=(add, *match.steps),
            operands={**match.operands, "x": graph.unwidened(x), "residual": graph.unwidened(residual)},
            results={**match.results, "sum": total},
            run=dataclasses.replace(call, op=op).run,
            is_optional=True,
            skips_rounding=match.skips_rounding or total.aval.dtype != FLOAT32,
        )


def _matches(graph: Graph, kind: type[Norm], end: Equation, quotient: norms.Quotient) -> Iterator[Match]:
    out, norm = Term.start(end.outvars[0]), norms.normalised(graph, quotient, kind.centres)
    if why := _why_unsuited(norm, out):
        raise UnlikeError(why)
    if (parameters := _parameters(graph, quotient, norm.features)) is None:
        return
    x, stored = graph.unwidened(norm.x.var), unviewed(graph, norm.x).var.aval.dtype
    inner = [step for step in norm.steps if step is not end or not is_rounding(end)]
    narrow = {step.outvars[0].aval.dtype for step in inner} - {FLOAT32}
    if others := narrow - {stored}:
        raise UnlikeError(f"it rounds to {others.pop()} on the way, and its input is {stored}")

    shape = out.var.aval.shape
    op = kind(
        epsilon=norm.epsilon,
        scale_offset=parameters[1],
        out_dtype=out.var.aval.dtype,
        out_dtype_is_explicit=is_rounding(end),
    )
    labels = norm.x.labels
    order = (
        range(len(labels)) if norm.x.spanned == out.spanned else np.argsort([each or 0 for each in labels])
    )
    call = _Call(
        op, tuple(map(int, order)), shape[: norm.features[0]], shape, stored != norm.x.var.aval.dtype
    )
    match = Match(
        steps=sorted(norm.steps, key=graph.analysis(_Index).places.__getitem__),
        operands={"x": x, **parameters[0]},
        results={"out": out.var},
        run=call.run,
        absorbs=(kind.name,),
        is_optional=is_rounding(end),
        skips_rounding=bool(narrow),
        bias=quotient.bias is not None,
    )
    yield from _with_residual(graph, match, call)
    yield match


def _find(kind: type[Norm], graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    index = graph.analysis(_Index)
    if not (index.has_roots and (end.primitive.name in ("mul", "div", "add") or is_rounding(end))):
        return
    for quotient in index.quotients(end.outvars[0]):
        is_centred = bool(norms.centring(graph, quotient.numerator))
        if kind.centres and not is_centred:
            continue
        try:
            yield from _matches(graph, kind, end, quotient)
        except UnlikeError as error:
            # The root is blamed, so that a norm is listed once, and not again for its scale and bias.
            if is_centred == kind.centres:
                yield Miss(quotient.radicand.steps[-1], str(error))


# A layer norm comes first, since it is also the RMS norm of a difference.
PATTERNS = [Pattern(kind.name, functools.partial(_find, kind)) for kind in (LayerNorm, RmsNorm)]
