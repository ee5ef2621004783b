"""Tells `explain` of fused calls and near misses. Named scopes survive every transformation and cache."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

import jax

from jaxops.base import compat
from jaxops.ir.jaxprs import Equation, in_scope

# Each is followed by its fields, as in a URL's query.
_FUSED, _NEAR_MISS, _LEFT = "jaxops_fused?", "jaxops_near_miss?", "jaxops_left?"


@dataclasses.dataclass(frozen=True)
class Fusion:
    """How often autocast put one of our ops in place of a pattern."""

    op: str
    activation: str | None
    bias: bool
    calls: int


@dataclasses.dataclass(frozen=True)
class TiledFusion(Fusion):
    """A region that runs in blocks. Its `op` is "tiled", and `source` ends in its matmul's "file.py:line".

    `saved_bytes` is the size of its large matmuls' results in one call, less one block's. Plain code stores
    a few arrays of that size.
    """

    source: str
    saved_bytes: int


# For each kind in the summary, how many one call replaced.
Replaced = tuple[tuple[str, int], ...]


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """Why `op` was not fused, or not as far as it might have been. `source` ends in "file.py:line"."""

    op: str
    source: str
    why: str


class Left(NamedTuple):
    """Some of a kind that were left alone. They show in a run of equations that includes the `primitive`."""

    kind: str
    primitive: str
    calls: int
    turn: int = 0  # It tells neighbouring runs apart.


def _fields(eqn: Equation, prefix: str) -> list[dict[str, str]]:
    queries = (name.removeprefix(prefix) for name in compat.scope_names(eqn) if name.startswith(prefix))
    return [dict(parse_qsl(query, keep_blank_values=True)) for query in queries]


def fused_scope(fusion: Fusion, replaced: Mapping[str, int]) -> contextlib.AbstractContextManager[None]:
    fields = dataclasses.asdict(fusion) | {"activation": fusion.activation or "", "bias": "yes" * fusion.bias}
    del fields["calls"]
    return jax.named_scope(_FUSED + urlencode(fields | dict(replaced)))


def fusion_at(eqn: Equation) -> tuple[Fusion, Replaced] | None:
    """The one call whose scope the equation is in, if any."""
    for each in _fields(eqn, _FUSED):
        fields = each.pop("op"), each.pop("activation") or None, bool(each.pop("bias")), 1
        source, saved = each.pop("source", ""), each.pop("saved_bytes", None)
        fusion = Fusion(*fields) if saved is None else TiledFusion(*fields, source, int(saved))
        return fusion, tuple((kind, int(count)) for kind, count in each.items())
    return None


def marked(eqn: Equation, misses: Iterable[NearMiss], left: Iterable[Left]) -> Equation:
    queries = (urlencode(dataclasses.asdict(miss)) for miss in dict.fromkeys(misses))
    return in_scope(
        eqn, *(_NEAR_MISS + query for query in queries), *(_LEFT + urlencode(each._asdict()) for each in left)
    )


def left_at(eqn: Equation) -> list[Left]:
    return [
        Left(each["kind"], each["primitive"], int(each["calls"]), int(each["turn"]))
        for each in _fields(eqn, _LEFT)
    ]


def near_misses_at(eqn: Equation) -> list[NearMiss]:
    return [NearMiss(**fields) for fields in _fields(eqn, _NEAR_MISS)]
