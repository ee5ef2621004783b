"""Tells `explain` of fused calls and near misses. Named scopes survive every transformation and cache."""

import collections
import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxops import compat
from jaxops.jaxprs import in_scope
from jaxops.sources import user_line

_SCOPE = re.compile(r"jaxops_fused\[(\w+),(\w*),(bias)?\]")
_MISS = re.compile(r"jaxops_near_miss\[(\w+)\]")


@dataclasses.dataclass(frozen=True)
class Fusion:
    """How often autocast put one of our ops in place of a pattern."""

    op: str
    activation: str | None
    bias: bool
    calls: int


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """Why `op` was not fused, or not as far as it might have been. `source` ends in "file.py:line"."""

    op: str
    source: str
    why: str


# Scopes end up in compiled programs and profiles, so they hold only a key: one for each line and reason.
_near_misses: dict[str, NearMiss] = {}


def marked(eqn: JaxprEqn, misses: Iterable[NearMiss]) -> JaxprEqn:
    keyed = {hashlib.sha256(repr(miss).encode()).hexdigest()[:12]: miss for miss in misses}
    _near_misses.update(keyed)
    return in_scope(eqn, *(f"jaxops_near_miss[{key}]" for key in keyed))


def fused_scope(op: str, activation: str | None, has_bias: bool) -> contextlib.AbstractContextManager[None]:
    return jax.named_scope(f"jaxops_fused[{op},{activation or ''},{'bias' if has_bias else ''}]")


def _calls(jaxpr: Any, outer: tuple[str, ...] = (), repeats: int = 1) -> Iterator[tuple[Any, Any, int]]:
    """Each fused call's description, the pass that it belongs to, and how often it runs."""
    for eqn in jaxpr.eqns:
        scopes = str(eqn.source_info.name_stack)
        stage = (
            *outer,
            *["backward"] * compat.is_transposed(eqn),
            *["again"] * ("rematted_computation" in compat.scope_names(eqn)),
        )
        if eqn.primitive.name in ("jit", "jaxops_op") and (match := _SCOPE.search(scopes)):
            yield (match[1], match[2] or None, bool(match[3])), stage, repeats
        for inner in jaxprs_in_params(eqn.params):
            yield from _calls(
                inner, stage, repeats * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)
            )


def fusions(jaxpr: Any) -> tuple[Fusion, ...]:
    """One call shows in the forward, in a checkpoint's recomputation and in the backward, but counts once."""
    counts: dict[Any, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
    for description, stage, repeats in _calls(jaxpr):
        counts[description][stage] += repeats
    return tuple(
        Fusion(op, activation, bias, max(each.values())) for (op, activation, bias), each in counts.items()
    )


def _marks(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Iterator[NearMiss]:
    for eqn in jaxpr.eqns:
        tracebacks = (eqn.source_info.traceback, *callers)
        for miss in filter(None, map(_near_misses.get, _MISS.findall(str(eqn.source_info.name_stack)))):
            # A library's jitted function has no line of the user's, and each of its callers has their own.
            yield dataclasses.replace(miss, source=miss.source or user_line(tracebacks) or "unknown")
        for inner in jaxprs_in_params(eqn.params):
            yield from _marks(inner, tracebacks)


def near_misses(jaxpr: Any) -> tuple[NearMiss, ...]:
    """A line that runs many times is listed once for each reason."""
    return tuple(dict.fromkeys(_marks(jaxpr)))
