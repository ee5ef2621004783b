"""Lists what `fuse=True` replaced, and what it nearly did, from the scopes that it left."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxops.base import compat
from jaxops.base.sources import user_line
from jaxops.dispatch.op_call import op_p
from jaxops.fusion.scopes import Fusion, NearMiss, fusion_at, near_misses_at
from jaxops.ir.calls import Call, is_call
from jaxops.ir.walk import Visit, walk


def _pass_of(visit: Visit) -> tuple[str, ...]:
    names = []
    for eqn in visit.path:
        names += ["backward"] * compat.is_transposed(eqn)
        names += ["again"] * ("rematted_computation" in compat.scope_names(eqn))
    return tuple(names)


def fusions(visits: Iterable[Visit]) -> tuple[Fusion, ...]:
    """One call shows in the forward, in a checkpoint's recomputation and in the backward, but counts once."""
    counts: dict[Fusion, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
    for visit in visits:
        if (is_call(visit.eqn, Call.JIT) or visit.eqn.primitive is op_p) and (call := fusion_at(visit.eqn)):
            counts[call][_pass_of(visit)] += visit.repeats
    return tuple(dataclasses.replace(call, calls=max(each.values())) for call, each in counts.items())


def near_misses(jaxpr: Any) -> tuple[NearMiss, ...]:
    """A line that runs many times is listed once for each reason."""
    misses = (
        # A library's jitted function has no line of the user's, and each of its callers has their own.
        dataclasses.replace(miss, source=miss.source or user_line(visit.tracebacks) or "unknown")
        for visit in walk(jaxpr)
        for miss in near_misses_at(visit.eqn)
    )
    return tuple(dict.fromkeys(misses))
