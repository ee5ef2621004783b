"""RMS and layer norms, with their scale and bias, a cast after them and a residual sum before."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxops.base.dtypes import FLOAT32
from jaxops.fusion.graph import Graph, fits_our_ops
from jaxops.fusion.pattern import Match, Miss, Pattern
from jaxops.fusion.patterns.norm import quotients
from jaxops.fusion.patterns.norm.call import NormCall
from jaxops.fusion.patterns.norm.moments import NotNormError
from jaxops.fusion.patterns.norm.terms import Term, is_rounding, unviewed
from jaxops.ir.jaxprs import Equation
from jaxops.ops.norm.rule import LayerNorm, Norm, RmsNorm


class _Index:
    """What both patterns ask of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.places = {eqn: place for place, eqn in enumerate(graph.equations)}
        self.has_roots = any(eqn.primitive.name in ("rsqrt", "sqrt", "pow") for eqn in graph.equations)
        self.quotients = functools.cache(lambda var: quotients.quotients(graph, Term.start(var)))


def _check_suits_the_op(norm: quotients.Normalised, out: Term) -> None:
    aval = out.var.aval
    if norm.features != out.spanned[-len(norm.features) :]:
        raise NotNormError(
            f"it normalises the axes {list(norm.features)} of {list(aval.shape)}, not the last"
        )
    if any(aval.sharding.spec[axis] is not None for axis in norm.features):
        raise NotNormError("the axis that it normalises is sharded, and the op would gather it")
    if unfit := [var for var in (norm.x.var, out.var) if not fits_our_ops(var)]:
        raise NotNormError(f"fusion takes no {unfit[0].aval.str_short()}")


def _with_residual(graph: Graph, match: Match, call: NormCall) -> Iterator[Match]:
    """The sum is then made, and its gradients are added and cast, in the norm's own passes over memory."""
    total = match.operands["x"]
    if not (add := graph.maker(total, "add")) or list(call.order) != sorted(call.order):
        return
    # A bias belongs to its product, and XLA needn't write out a broadcast.
    if math.prod(call.rows) == 1 or any(
        var.aval.shape != call.shape or graph.maker(var, "broadcast_in_dim") for var in add.invars
    ):
        return
    x, residual = map(graph.unwidened, add.invars)
    op = dataclasses.replace(call.op, results=("out", "sum"), sum_dtype=total.aval.dtype)
    widens_term = {x.aval.dtype, residual.aval.dtype} != {total.aval.dtype}
    yield dataclasses.replace(
        match,
        steps=(add, *match.steps),
        operands={**match.operands, "x": x, "residual": residual},
        results={**match.results, "sum": total},
        run=dataclasses.replace(call, op=op, widens_term=widens_term).run,
        is_optional=True,
        skips_rounding=match.skips_rounding or total.aval.dtype != FLOAT32,
    )


def _matches(graph: Graph, kind: type[Norm], end: Equation, quotient: quotients.Quotient) -> Iterator[Match]:
    out, norm = Term.start(end.outvars[0]), quotients.normalised(graph, quotient, kind.centres)
    _check_suits_the_op(norm, out)
    affine = quotients.affine(graph, quotient, norm.features)
    # A program in 16 bits rounds to its input's dtype as a matter of course. Any other cast is deliberate.
    stored = unviewed(graph, norm.x).var.aval.dtype
    inner = (step for step in norm.steps if step is not end or not is_rounding(end))
    narrow = {step.outvars[0].aval.dtype for step in inner} - {FLOAT32}
    if others := narrow - {stored}:
        raise NotNormError(f"it rounds to {min(map(str, others))} on the way, and its input is {stored}")

    aval, order = out.var.aval, list(range(len(norm.x.labels)))
    if norm.x.spanned != out.spanned:
        order.sort(key=lambda axis: norm.x.labels[axis] or 0)
    op = kind(
        epsilon=norm.epsilon,
        scale_offset=affine.offset,
        out_dtype=aval.dtype,
        out_dtype_is_explicit=is_rounding(end),
    )
    call = NormCall(
        op, tuple(order), aval.shape[: norm.features[0]], aval.shape, stored != norm.x.var.aval.dtype
    )
    match = Match(
        steps=sorted(norm.steps, key=graph.analysis(_Index).places.__getitem__),
        operands={"x": graph.unwidened(norm.x.var), **affine.vectors},
        results={"out": out.var},
        run=call.run,
        absorbs=(kind.name,),
        is_optional=is_rounding(end),
        skips_rounding=bool(narrow) or affine.rounds_offset,
        bias=quotient.bias is not None,
    )
    yield from _with_residual(graph, match, call)
    yield match


def _find(kind: type[Norm], graph: Graph, end: Equation) -> Iterator[Match | Miss]:
    index = graph.analysis(_Index)
    if not (index.has_roots and (end.primitive.name in ("mul", "div", "add") or is_rounding(end))):
        return
    for quotient in index.quotients(end.outvars[0]):
        is_centred = bool(quotients.centring(graph, quotient.numerator))
        if kind.centres and not is_centred:
            continue
        try:
            yield from _matches(graph, kind, end, quotient)
        except NotNormError as error:
            # Only the shortest reading is a near miss. What follows a norm needn't be a scale or a bias.
            products = (step for step in quotient.radicand.steps[1:] if step.primitive.name in ("mul", "div"))
            if is_centred == kind.centres and not any(index.quotients(step.outvars[0]) for step in products):
                yield Miss(quotient.radicand.steps[-1], str(error))


# A layer norm comes first, since it is also the RMS norm of a difference.
PATTERNS = [Pattern(kind.name, functools.partial(_find, kind)) for kind in (LayerNorm, RmsNorm)]
