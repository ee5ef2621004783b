"""How a stage's arrays are split among the devices of an Auto mesh, as seen from one device."""

import dataclasses
from collections.abc import Hashable, Mapping

from jax import Array, lax

Shapes = Mapping[str, tuple[int, ...]]
AxisLabels = Mapping[str, tuple[Hashable, ...]]
MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Shards:
    platform: str
    axes: Mapping[Hashable, MeshAxes]  # Of each label that is split.
    # For each result, those that split the work but not the result. So each device has a part of a sum.
    summed: Mapping[str, MeshAxes]

    def total(self, result: str, part: Array) -> Array:
        return lax.psum(part, self.summed[result]) if self.summed[result] else part


def with_gradients(labels: AxisLabels) -> AxisLabels:
    """The gradient of x is "dx", and has its axes."""
    return {**labels, **{f"d{name}": axes for name, axes in labels.items()}}
