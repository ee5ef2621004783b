"""How a stage's arrays are split among the devices of an Auto mesh, as seen from one device."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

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


def with_spare_axes(
    assigned: Mapping[Hashable, tuple[Any, ...]],
    used: Iterable[Any],
    labels: AxisLabels,
    shapes: Shapes,
    mesh_shape: Mapping[Any, int],
) -> dict[Hashable, tuple[Any, ...]]:
    """Each mesh axis that is `used`, and that no label has, goes to the first label that it divides."""
    sizes = {label: size for name in shapes for label, size in zip(labels[name], shapes[name], strict=True)}
    found = dict(assigned)
    for axis in used:
        for label in (label for label in sizes if label is not None):
            axes = (*found.get(label, ()), axis)
            is_spare = not any(axis in each for each in found.values())
            if is_spare and sizes[label] % math.prod(mesh_shape[each] for each in axes) == 0:
                found[label] = axes
    return found
