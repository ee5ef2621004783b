"""Runs a kernel on an Auto mesh, where only the compiler knows how arrays are sharded.

The stage's labels become a rule by which shardings pass through the call. Once the compiler has settled them,
it asks for the program of one device.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops.backends.shards import AxisLabels, MeshAxes, Shapes, Shards, with_spare_axes
from jaxops.backends.stage import Arrays
from jaxops.base import compat
from jaxops.base.version import __version__
from jaxops.ir.walk import walk

Assignment = Mapping[Hashable, MeshAxes]


class UnfitShardError(Exception):
    """The kernel takes the whole arrays, but not shards of this shape."""


def _primes(number: int) -> list[int]:
    factor = next((each for each in range(2, number + 1) if number % each == 0), None)
    return [factor, *_primes(number // factor)] if factor else []


def _tiles(sharding: Any) -> list[np.ndarray]:
    """For each dimension of an `HloSharding`, which tile each device has."""
    if not sharding.is_tiled():
        return []
    sizes = sharding.tile_assignment_dimensions()
    tiles = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), sizes)
    return list(tiles[: len(sizes) - sharding.replicate_on_last_tile_dim()])


def finest_mesh(count: int, shardings: Sequence[Any] = ()) -> AbstractMesh:
    """Its axes are of prime sizes, since the compiler may use a part of the user's, as after a reshape."""
    devices, tiles = np.arange(count), [tile for sharding in shardings for tile in _tiles(sharding)]

    def is_boundary(stride: int) -> bool:
        return all(
            (tile == tile[devices % stride] + tile[devices - devices % stride]).all() for tile in tiles
        )

    sizes: list[int] = []
    while primes := _primes(count // math.prod(sizes)):
        sizes.insert(0, next((each for each in primes if is_boundary(each * math.prod(sizes))), primes[0]))
    return AbstractMesh(tuple(sizes), tuple(f"jaxops_{place}" for place in range(len(sizes))))


def _axes_of(sharding: Any, mesh: AbstractMesh, rank: int) -> list[MeshAxes]:
    """For each dimension. If this misreads one, the compiler moves the data to suit."""
    neighbours = {axis: math.prod(mesh.axis_sizes[place + 1 :]) for place, axis in enumerate(mesh.axis_names)}
    steps = ([(int(tile[device]), axis) for axis, device in neighbours.items()] for tile in _tiles(sharding))
    return [tuple(axis for step, axis in sorted(each, reverse=True) if step) for each in steps] or [()] * rank


def _unprinted(jaxpr: Any) -> Iterator[Any]:
    """What a jaxpr's text leaves out: its constants, and the static arguments of our calls."""
    for each in (jaxpr, *(param for visit in walk(jaxpr) for param in visit.eqn.params.values())):
        yield from (hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in getattr(each, "consts", ()))
        yield from [vars(each)] if dataclasses.is_dataclass(each) else ()


@dataclasses.dataclass(frozen=True)
class Partitioner:
    """Axes with one label may differ in size, as heads of queries and keys do, if one divides the other."""

    local: Callable[[Arrays, Shards], Arrays]
    operands: Mapping[str, jax.ShapeDtypeStruct]
    results: Mapping[str, jax.ShapeDtypeStruct]
    labels: AxisLabels
    mesh: AbstractMesh
    platform: str
    spreads_rows: bool = False  # As in a stage.
    # The compiler asks once for each layer.
    _programs: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return {name: each.shape for name, each in {**self.operands, **self.results}.items()}

    def _dimensions(self, name: str) -> list[tuple[Hashable, int]]:
        """Each one's label and size. What is broadcast has no label."""
        pairs = zip(self.labels[name], self._shapes[name], strict=True)
        return [(None if size == 1 else label, size) for label, size in pairs]

    def _sizes(self, label: Hashable) -> set[int]:
        return {size for name in self._shapes for own, size in self._dimensions(name) if own == label}

    def _rule(self) -> SdyShardingRule:
        factors: dict[Hashable, str] = {}
        sizes: dict[str, Any] = {}

        def factor(*key: Hashable) -> str:
            return factors.setdefault(key, f"f{len(factors)}")

        def mapping(name: str, place: int, label: Hashable, size: int) -> str | CompoundFactor:
            if label is None:
                return factor(None, name, place)
            if size == (least := min(self._sizes(label))):
                return factor(label)
            sizes[factor(label, size)] = size // least
            return CompoundFactor(factor(label), factor(label, size))

        operands, results = (
            tuple(
                ArrayMapping(
                    *(mapping(name, place, *each) for place, each in enumerate(self._dimensions(name)))
                )
                for name in names
            )
            for names in (self.operands, self.results)
        )
        return SdyShardingRule(operands, results, **sizes)

    def _count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _dividing(self, axes: MeshAxes, sizes: set[int]) -> MeshAxes:
        """The most of the first axes that split the largest size evenly, and each other or use it up."""
        for length in range(len(axes), 0, -1):
            counts = [self._count(axes[: end + 1]) for end in range(length)]
            if max(sizes) % counts[-1] == 0 and all(
                size % counts[-1] == 0 or size in counts for size in sizes
            ):
                return axes[:length]
        return ()

    def _assignment(self, shardings: Mapping[str, Any]) -> Assignment:
        """First come, first served, in the order of the labels."""
        assigned: dict[Hashable, MeshAxes] = {}
        used: list[str] = []
        for name in (name for name in self.labels if name in shardings):
            dimensions = self._dimensions(name)
            given = _axes_of(shardings[name], self.mesh, len(dimensions))
            used += itertools.chain(*given)
            for (label, _), axes in zip(dimensions, given, strict=True):
                taken = set(itertools.chain(*assigned.values()))
                free = tuple(axis for axis in axes if axis not in taken)
                if label not in (None, *assigned) and (free := self._dividing(free, self._sizes(label))):
                    assigned[label] = free
        return with_spare_axes(
            assigned, used if self.spreads_rows else (), self.labels, self._shapes, self.mesh.shape
        )

    def _split(self, name: str, assigned: Assignment) -> list[MeshAxes]:
        return [self._dividing(assigned.get(label, ()), {size}) for label, size in self._dimensions(name)]

    def _traced(self, assigned: Assignment) -> Any:
        def shard(name: str, whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            counts = map(self._count, self._split(name, assigned))
            return whole.update(shape=tuple(n // count for n, count in zip(whole.shape, counts, strict=True)))

        def summed(name: str) -> MeshAxes:
            own = set(itertools.chain(*self._split(name, assigned)))
            return tuple(axis for axes in assigned.values() for axis in axes if axis not in own)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            shards = Shards(self.platform, assigned, {name: summed(name) for name in self.results})
            found = self.local(dict(zip(self.operands, arrays, strict=True)), shards)
            return [found[name] for name in self.results]

        if (key := (self.mesh, *assigned.items())) not in self._programs:
            trace = jax.make_jaxpr(function, axis_env=list(self.mesh.shape.items()))
            self._programs[key] = trace(*itertools.starmap(shard, self.operands.items()))
        return self._programs[key]

    def _partition(self, operands: Sequence[Any], results: Sequence[Any]) -> compat.Partition:
        given = [*operands, *results]
        return dataclasses.replace(self, mesh=finest_mesh(self.mesh.size, given))._for_shardings(given)

    def _for_shardings(self, given: Sequence[Any]) -> compat.Partition:
        assigned = self._assignment(dict(zip(self._shapes, given, strict=True)))
        while True:
            try:
                jaxpr = self._traced(assigned)
                break
            except UnfitShardError:
                assigned = dict(list(assigned.items())[:-1])

        def shardings(names: Mapping[str, Any]) -> list[NamedSharding]:
            return [NamedSharding(self.mesh, PartitionSpec(*self._split(name, assigned))) for name in names]

        return self.mesh, jaxpr_as_fun(jaxpr), shardings(self.results), shardings(self.operands)

    def lower(self, ctx: Any, values: Sequence[Any], identity: str) -> Sequence[Any]:
        """The compilation cache sees no more of the device's program than this digest."""
        program = re.sub(
            r"0x[0-9a-f]+", "", f"{identity} {(jaxpr := self._traced({}))} {list(_unprinted(jaxpr))}"
        )
        text = f"{__version__} {self.platform} {self.mesh.size} {dict(self.labels)} {program}"
        digest = hashlib.sha256(text.encode()).hexdigest()
        return compat.partitioned_call(ctx, values, digest, self._rule(), self._partition)
