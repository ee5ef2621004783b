"""Finds what a tuning file says about a call."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxops.backends.stage import Avals, Kernel, Stage
from jaxops.backends.table import BACKENDS
from jaxops.base.tuning_file import Entry, Tuning
from jaxops.dispatch.site import Site


class Candidate(NamedTuple):
    implementation: str
    kernel: Kernel
    why_unsupported: str | None
    is_doubted: bool


class TuningKey(NamedTuple):
    """What a call and an entry are compared by."""

    stage: str
    dtype: str
    form: str
    sizes: list[int]

    @classmethod
    def of(cls, stage: Stage, operands: Avals) -> "TuningKey":
        floats = [dtype for dtype in stage.all_dtypes(operands) if jnp.issubdtype(dtype, jnp.floating)]
        narrowest = min(floats, key=lambda dtype: (dtype.itemsize, dtype.name))
        dtype = stage.compute_dtype if stage.listed_as else narrowest
        return cls(stage.name, dtype.name, stage.form, list(stage.sizes(operands)))

    def distance(self, entry: Entry) -> float:
        """In doublings, of each size and of their product. Another form counts as one."""
        steps = [
            math.log2(max(a, 1)) - math.log2(max(b, 1)) for a, b in zip(self.sizes, entry.sizes, strict=True)
        ]
        return math.hypot(*steps, sum(steps)) + (self.form != entry.form)


def offers(
    stage: Stage, operands: Avals, site: Site, interpret: bool = False
) -> Iterator[tuple[str, Candidate]]:
    """Every kernel of the platform, by its name in a tuning file."""
    for backend in (each for each in BACKENDS if each.platform == site.platform and each.listed(stage)):
        why_none = site.why_not_hardware_of(backend) or site.why_not_program(backend, stage, operands)
        for place, kernel in enumerate([] if why_none else backend.kernels(stage, interpret), 1):
            why = kernel.why_unsupported(stage, operands) or backend.why_not_installed()
            offer = Candidate(
                backend.implementation, kernel, why, not why and bool(kernel.why_slower(stage, operands))
            )
            yield backend.implementation + f":{place}" * (place > 1), offer


def nearest(tuning: Tuning, call: TuningKey, offered: Mapping[str, Candidate]) -> Entry | None:
    """The built-in rules know where a kernel's speed falls off, so no entry speaks for the other side."""
    doubts = {name: offer.is_doubted for name, offer in offered.items() if not offer.why_unsupported}
    alike = (
        entry
        for entry in tuning.entries
        if (entry.stage, entry.dtype, len(entry.sizes)) == (call.stage, call.dtype, len(call.sizes))
        and all((name in entry.doubted) == doubts[name] for name in doubts if name in entry.seconds)
    )
    return min(alike, key=call.distance, default=None)


def ranking(entry: Entry) -> list[str]:
    return sorted(entry.seconds, key=lambda name: (name != entry.winner, entry.seconds[name]))
