"""What the searches find."""

import dataclasses
from typing import Any

import numpy as np

from jaxops.diagnose.layers import ModelOp
from jaxops.diagnose.sites import SourceSite


@dataclasses.dataclass
class Cause:
    kind: str
    is_backward: bool
    layer: ModelOp
    error: float  # That it makes when all else is in order.
    detail: str
    sites: list[SourceSite]  # Its own, and those of what follows from it.
    steps: tuple[int, ...] = ()
    is_one_layer: bool = True  # Or else several on the same line share the blame.


def steps_of(number: Any, loops: tuple[tuple[int, bool], ...]) -> tuple[int, ...]:
    """The step of each loop, outermost first."""
    lengths = [2**31, *(max(length, 1) for length, _ in loops[1:])]
    return tuple(map(int, np.unravel_index(number, lengths))) if loops else ()


def in_order_of_time(loops: list[tuple[tuple[int, bool], ...]], numbers: Any) -> list[int]:
    """The places of some watches, by when each met its trouble. Neighbours in a loop go by its step."""
    keys, start = [], 0
    for place, (around, number) in enumerate(zip(loops, numbers, strict=True)):
        if not around or around[:1] != loops[start][:1]:
            start = place
        step = steps_of(number, around)[0] * (-1 if around[0][1] else 1) if around else 0
        keys.append((start, step, place))
    return [place for *_, place in sorted(keys)]
