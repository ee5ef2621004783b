"""Turns masks and biases into the op's: a band, lengths, segment ids, and the smallest arrays that do."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.stage import Arrays
from jaxops.fusion.patterns.attention.diagonals import Diagonals
from jaxops.fusion.patterns.attention.roles import Roles
from jaxops.ir.axes import Layout, overlap, size_of
from jaxops.ir.conditions import Condition, Conditions, all_hold, itself, terms_of
from jaxops.ir.softmax.formula import Affine, Bias, MaskedFill, as_penalty
from jaxops.ir.terms import Bindings, Term
from jaxops.ops.attention.scores import DEFAULT_FILL, HIDING_BIAS, Band, Masking


@dataclasses.dataclass(frozen=True)
class Masks:
    roles: Roles
    masking: Masking
    fill: float
    offsets: Affine  # Its offset is the op's bias.
    band: Band
    segments: tuple[Term, Term] | None  # The queries' and the keys'.
    segment_key: Callable[[Array], Array]
    of_queries: Conditions  # They go into the segments, so that the mask needn't have the queries' axis.
    others: Conditions
    key_lengths: Term | None

    @property
    def stored(self) -> int:
        """How many of its arrays vary along both the keys and some other axis of the queries."""
        own, keys = self.roles.queries + self.roles.group, self.roles.keys
        axes = [
            *(each.axes for each in self.others),
            *(term.axes for term in self.offsets.offset_terms(self.fill)),
        ]
        return sum(overlap(each, own) and overlap(each, keys) for each in axes)

    @property
    def bias_hides(self) -> bool:
        return any((mask := as_penalty(stage)) and mask.fill <= HIDING_BIAS for stage in self.offsets.stages)

    @property
    def terms(self) -> list[Term]:
        return [
            *self.offsets.offset_terms(self.fill),
            *(self.segments or ()),
            *filter(None, [self.key_lengths]),
            *terms_of(self.of_queries + self.others),
        ]

    def operands(self, known: Bindings) -> Arrays:
        found = {"mask": all_hold(self.others, known, self.roles.scores)} if self.others else {}
        if (bias := self.offsets.offset(known, self.roles.scores, self.fill)) is not None:
            found["bias"] = bias
        if self.key_lengths:
            batch = Layout(tuple(self.roles.batch))
            lengths = self.key_lengths.evaluated(known, batch).clip(0, size_of(self.roles.keys))
            found["key_lengths"] = jnp.zeros(batch.shape, np.int32) + lengths.astype(np.int32)
        return found | self._segment_ids(known) if self.segments or self.of_queries else found

    def _segment_ids(self, known: Bindings) -> Arrays:
        batch, rows, keys = self.roles.batch, self.roles.queries, self.roles.keys
        layouts = Layout((*batch, rows)), Layout((*batch, keys))
        ids: list[Array] = [jnp.zeros(each.shape, np.int32) for each in layouts]
        for side, term in enumerate(self.segments or ()):
            ids[side] += self.segment_key(term.evaluated(known, layouts[side])).astype(np.int32)
        if self.of_queries:
            # No key has this id, unless the ids include both ends of int32's range.
            ids[0] = jnp.where(
                all_hold(self.of_queries, known, layouts[0]), ids[0], ids[1].min(-1, keepdims=True) - 1
            )
        elif self.segments:
            first, second = (term.source for term in self.segments)
            mirrored = tuple(keys if dim == rows else dim for dim in first.layout.dims)
            if first.var is second.var and mirrored == second.layout.dims and size_of(rows) == size_of(keys):
                ids[0] = ids[1]  # So the op knows that each query sees itself.
        return {"query_segments": ids[0], "key_segments": ids[1]}


def _as_segments(condition: Condition, roles: Roles) -> tuple[Term, Term] | None:
    if len(condition.terms) != 2 or not condition.truth:
        return None
    if condition.key is itself and condition.terms[0].dtype.itemsize > 4:
        return None
    for query, key in (condition.terms, condition.terms[::-1]):
        if not (
            query.spans(roles.heads + roles.group + roles.keys)
            or key.spans(roles.heads + roles.group + roles.queries)
        ):
            return query, key
    return None


class _Meaning(NamedTuple):
    """What the op's mask does, on which conditions, and the stages whose offset is its bias."""

    masking: Masking
    mask: MaskedFill
    offsets: Affine


def _of_biases(stages: Sequence[Any], penalties: dict[Any, MaskedFill], roles: Roles) -> _Meaning:
    """The last penalty that would be as large as the scores becomes the mask, or else one that hides keys."""
    last = itertools.takewhile(lambda stage: isinstance(stage, Bias), reversed(stages))
    of_keys = [stage for stage in last if stage in penalties and stage.term.spans(roles.keys)]
    large = (stage for stage in of_keys if stage.term.spans(roles.queries))
    hiding = (stage for stage in of_keys if penalties[stage].fill <= HIDING_BIAS)
    if stage := next(itertools.chain(large, hiding), None):
        rest = tuple(each for each in stages if each is not stage)
        return _Meaning(Masking.ADDS, penalties[stage], Affine(stages=rest))
    return _Meaning(Masking.REPLACES, MaskedFill((), DEFAULT_FILL), Affine(stages=tuple(stages)))


def _meaning(affine: Affine, bands: dict[Condition, Band | None], roles: Roles) -> _Meaning:
    penalties = {stage: mask for stage in affine.stages if (mask := as_penalty(stage))}
    every = [*affine.masks, *penalties.values()]
    # Where each query sees some key, it doesn't matter how the others were hidden.
    are_bands = len(every) == len(affine.stages) and all(bands.values())
    sizes = size_of(roles.queries), size_of(roles.keys)
    hide = are_bands and all(mask.fill <= HIDING_BIAS for mask in every)
    if hide and not _intersection(bands.values()).has_empty_rows(*sizes):
        return _Meaning(Masking.REPLACES, MaskedFill(tuple(bands), DEFAULT_FILL), Affine())
    infinite = {stage: mask for stage, mask in penalties.items() if mask.fill == -math.inf}
    affine = Affine(stages=tuple(infinite.get(stage, stage) for stage in affine.stages))
    if not affine.masks:
        return _of_biases(affine.stages, penalties, roles)
    fill = min((mask.fill for mask in affine.masks), key=abs)
    later = Affine(stages=affine.stages[affine.stages.index(affine.masks[0]) :])
    if not later.weights.is_constant or math.inf in (mask.fill for mask in later.masks):
        return _Meaning(Masking.KEEPS_BIAS, MaskedFill(affine.conditions, 0.0), affine)
    if fill != -math.inf and later.offset_terms(fill):
        return _Meaning(Masking.KEEPS_BIAS, MaskedFill(affine.conditions, fill), affine)
    rest = tuple(stage for stage in affine.stages if not isinstance(stage, MaskedFill))
    return _Meaning(Masking.REPLACES, MaskedFill(affine.conditions, fill), Affine(stages=rest))


def _intersection(bands: Iterable[Band | None]) -> Band:
    return functools.reduce(operator.and_, filter(None, bands), Band())


def masks_of(affine: Affine, roles: Roles) -> Masks:
    diagonals = Diagonals(Layout((*roles.batch, roles.heads, roles.group)).axes, roles.queries, roles.keys)
    masks = [*affine.masks, *filter(None, map(as_penalty, affine.stages))]
    bands = {each: diagonals.band(each) for mask in masks for each in mask.conditions}
    masking, mask, offsets = _meaning(affine, bands, roles)
    conditions = mask.conditions
    rest = [each for each in conditions if not bands[each]]
    key_lengths = None
    for each in rest:
        lengths = diagonals.key_lengths(each)
        if lengths and not lengths.spans(roles.heads + roles.group + roles.queries + roles.keys):
            key_lengths, rest = lengths, [other for other in rest if other is not each]
            break
    segments = next((each for each in rest if _as_segments(each, roles)), None)
    rest = [each for each in rest if each is not segments]
    of_queries = [
        each
        for each in rest
        if overlap(each.axes, roles.queries)
        and not overlap(each.axes, roles.heads + roles.group + roles.keys)
    ]
    if not segments and len(of_queries) == len(rest):
        of_queries = []
    return Masks(
        roles,
        masking,
        mask.fill,
        offsets,
        _intersection(map(bands.get, conditions)),
        segments and _as_segments(segments, roles),
        segments.key if segments else itself,
        tuple(of_queries),
        tuple(each for each in rest if each not in of_queries),
        key_lengths,
    )
