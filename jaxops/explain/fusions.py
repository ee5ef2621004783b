"""Lists what `fuse=True` replaced, and what it nearly did, from the scopes that it left."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from jaxops.base import compat
from jaxops.base.sources import user_line
from jaxops.dispatch.kernel_call import kernel_p
from jaxops.dispatch.op_call import op_p
from jaxops.explain.report import Coverage
from jaxops.fusion.scopes import (
    Fusion,
    Left,
    NearMiss,
    Replaced,
    TiledFusion,
    fusion_at,
    left_at,
    near_misses_at,
)
from jaxops.ir.calls import Call, body_of, inner_jaxprs, is_call
from jaxops.ir.jaxprs import Equation
from jaxops.ir.walk import Visit, contains, walk

_KINDS = {
    "dot_product_attention": "attention",
    "linear_cross_entropy": "losses",
    **dict.fromkeys(("rms_norm", "layer_norm", "batch_norm", "group_norm"), "norms"),
}


def _pass_of(visit: Visit) -> tuple[str, ...]:
    names = []
    for eqn in visit.path:
        names += ["backward"] * compat.is_transposed(eqn)
        names += ["again"] * ("rematted_computation" in compat.scope_names(eqn))
    return tuple(names)


def _runs_an_op(eqn: Equation) -> bool:
    """Under `grad`, a scan moves the constant part of a call out of its loop, as a call of its own."""
    if is_call(eqn, Call.JIT):
        return contains(body_of(eqn), lambda inner: inner.primitive in (op_p, kernel_p))
    return eqn.primitive is op_p


def fusions(visits: Iterable[Visit]) -> dict[tuple[Fusion, Replaced], int]:
    """The calls of each kind, with what each replaced.

    One call shows in the forward, in a checkpoint's recomputation and in the backward, but counts once.
    """
    counts: dict[tuple[Fusion, Replaced], collections.Counter[Any]] = collections.defaultdict(
        collections.Counter
    )
    for visit in visits:
        if (call := fusion_at(visit.eqn)) and _runs_an_op(visit.eqn):
            fusion, replaced = call
            if isinstance(fusion, TiledFusion) and not fusion.source:
                call = dataclasses.replace(fusion, source=user_line(visit.tracebacks) or "unknown"), replaced
            counts[call][_pass_of(visit)] += visit.repeats
    return {call: max(each.values()) for call, each in counts.items()}


def listed(calls: dict[tuple[Fusion, Replaced], int]) -> tuple[Fusion, ...]:
    counts = collections.Counter[Fusion]()
    for (fusion, _), count in calls.items():
        counts[fusion] += count
    return tuple(dataclasses.replace(fusion, calls=count) for fusion, count in counts.items())


def _left_alone(jaxpr: Any) -> collections.Counter[str]:
    """Transformations turn one marked equation into a run of them, which counts once."""
    counts = collections.Counter[str]()
    runs: dict[tuple[Equation, ...], set[Left]] = {}  # For each jaxpr, the marks whose run has been counted.
    for visit in walk(jaxpr):
        marks = set() if _pass_of(visit) else set(left_at(visit.eqn))
        counted = runs[visit.callers] = runs.get(visit.callers, set()) & marks
        for mark in marks - counted:
            inner = (each.eqn for body in inner_jaxprs(visit.eqn) for each in walk(body))
            if any(eqn.primitive.name == mark.primitive for eqn in itertools.chain([visit.eqn], inner)):
                counted.add(mark)
                counts[mark.kind] += mark.calls * visit.repeats
    return counts


def coverage(jaxpr: Any, calls: dict[tuple[Fusion, Replaced], int]) -> tuple[Coverage, ...]:
    """Nothing, if the function has nothing that `fuse=True` looked at."""
    fused, left = collections.Counter[str](), _left_alone(jaxpr)
    for (fusion, replaced), count in calls.items():
        fused.update({_KINDS.get(fusion.op, ""): count} | {kind: count * each for kind, each in replaced})
    kinds = [
        "attention",
        "losses",
        "norms",
        "matmuls",
        *(["other softmaxes"] if (fused + left)["other softmaxes"] else []),
    ]
    return tuple(Coverage(kind, fused[kind], fused[kind] + left[kind]) for kind in kinds if calls or left)


def near_misses(jaxpr: Any) -> tuple[NearMiss, ...]:
    """A line that runs many times is listed once for each reason."""
    misses = (
        # A library's jitted function has no line of the user's, and each of its callers has their own.
        dataclasses.replace(miss, source=miss.source or user_line(visit.tracebacks) or "unknown")
        for visit in walk(jaxpr)
        for miss in near_misses_at(visit.eqn)
    )
    return tuple(dict.fromkeys(misses))
