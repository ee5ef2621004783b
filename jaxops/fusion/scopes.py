"""Tells `explain` of fused calls and near misses. Named scopes survive every transformation and cache."""

import contextlib
import dataclasses
from collections.abc import Iterable
from urllib.parse import parse_qsl, urlencode

import jax

from jaxops.base import compat
from jaxops.ir.jaxprs import Equation, in_scope

# Each is followed by its fields, as in a URL's query.
_FUSED, _NEAR_MISS = "jaxops_fused?", "jaxops_near_miss?"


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


def _fields(eqn: Equation, prefix: str) -> list[dict[str, str]]:
    queries = (name.removeprefix(prefix) for name in compat.scope_names(eqn) if name.startswith(prefix))
    return [dict(parse_qsl(query, keep_blank_values=True)) for query in queries]


def fused_scope(op: str, activation: str | None, has_bias: bool) -> contextlib.AbstractContextManager[None]:
    fields = {"op": op, "activation": activation or "", "bias": "yes" if has_bias else ""}
    return jax.named_scope(_FUSED + urlencode(fields))


def fusion_at(eqn: Equation) -> Fusion | None:
    """The one call whose scope the equation is in, if any."""
    calls = (
        Fusion(each["op"], each["activation"] or None, bool(each["bias"]), 1) for each in _fields(eqn, _FUSED)
    )
    return next(calls, None)


def marked(eqn: Equation, misses: Iterable[NearMiss]) -> Equation:
    queries = (urlencode(dataclasses.asdict(miss)) for miss in dict.fromkeys(misses))
    return in_scope(eqn, *(_NEAR_MISS + query for query in queries))


def near_misses_at(eqn: Equation) -> list[NearMiss]:
    return [NearMiss(**fields) for fields in _fields(eqn, _NEAR_MISS)]
