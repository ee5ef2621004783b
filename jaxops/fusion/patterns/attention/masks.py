"""Sorts a reading's masks and biases into a band of diagonals, which is never stored, and the rest."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxops.fusion.constants import given_value
from jaxops.fusion.graph import Graph
from jaxops.fusion.patterns.attention.axes import Axis, Placed, unbroadcast
from jaxops.fusion.patterns.attention.conditions import Condition, conjuncts
from jaxops.fusion.patterns.attention.diagonals import Diagonals, band_of
from jaxops.fusion.patterns.attention.path import Reading


@dataclasses.dataclass
class Masks:
    queries: Axis | None
    fill: float | None
    conditions: list[Condition]
    biases: list[tuple[Placed, float]]
    bands: list[tuple[int, int]] = dataclasses.field(default_factory=list)


def _is_always_met(graph: Graph, condition: Condition) -> bool:
    value = given_value(graph, condition.placed.var)
    return value is not None and not np.ndim(value) and bool(value) == condition.truth


def _take_added_bands(
    masks: Masks, diagonals: Diagonals, queries: int, keys: int, hiding_bias: float
) -> None:
    """A finite penalty masks nothing in a row that has it throughout, so there must be no such row."""
    bands, rest, penalties = [], [], [-math.inf if masks.fill is None else masks.fill]
    for bias, factor in masks.biases:
        values = diagonals.values(bias)
        added = None if values is None else values.astype(float) * factor
        if (
            added is not None
            and ((added == 0) | (added <= hiding_bias)).all()
            and (band := band_of(diagonals.ahead, added == 0))
        ):
            bands.append(band)
            penalties += added[added != 0].tolist()
        else:
            rest.append((bias, factor))
    lowers, uppers = zip((1 - queries, keys), *bands, *masks.bands, strict=True)
    fills_every_row = max(max(lowers), 0) <= min(uppers) and queries - 1 + max(lowers) < keys
    is_alone = not (rest or masks.conditions) and fills_every_row and max(penalties) <= hiding_bias
    if bands and (is_alone or max(penalties) == -math.inf):
        masks.bands, masks.biases, masks.fill = masks.bands + bands, rest, -math.inf


def _along(graph: Graph, reading: Reading, queries: Axis | None, hiding_bias: float) -> Masks:
    parts = [
        part
        for each in reading.conditions
        for part in conjuncts(graph, each)
        if not _is_always_met(graph, part)
    ]
    masks = Masks(
        queries, reading.fill, parts, [(unbroadcast(graph, bias), factor) for bias, factor in reading.biases]
    )
    if queries is None or len(reading.keys) != 1:
        return masks
    diagonals, masks.conditions = Diagonals(graph, queries, reading.keys[0]), []
    for condition in parts:
        values = diagonals.values(condition.placed)
        if values is not None and (band := band_of(diagonals.ahead, (values != 0) == condition.truth)):
            masks.bands.append(band)
        else:
            masks.conditions.append(condition)
    _take_added_bands(masks, diagonals, queries.size, reading.keys[0].size, hiding_bias)
    return masks


def masks_of(graph: Graph, reading: Reading, candidates: list[Axis], hiding_bias: float) -> Masks:
    """The queries' axis is the candidate along which the fewest masks are left, or else the longest."""
    longest_first: list[Any] = sorted(candidates, key=lambda axis: -axis.size)
    options = [_along(graph, reading, axis, hiding_bias) for axis in longest_first or [None]]
    return min(options, key=lambda masks: len(masks.conditions) + len(masks.biases))
