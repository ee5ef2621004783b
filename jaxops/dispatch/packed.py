"""Quantised operands. A primitive takes each as two arrays, and ops and kernels see it as one."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax import lax

from jaxops.backends.native.call import call
from jaxops.backends.shards import AxisLabels
from jaxops.backends.stage import Arrays, Batchable, Kernel
from jaxops.base.codes import Packing
from jaxops.base.dtypes import FLOAT32, FLOAT64
from jaxops.base.packed import QuantizedArray, in_parts, is_packed, shard_count, unpacked
from jaxops.dispatch.sharding import mesh_axes_of_labels

Packings = tuple[tuple[str, Packing], ...]
_SCALES = ".scales"


def owner(name: str) -> str:
    """The operand that an array belongs to. The codes have its own name."""
    return name.removesuffix(_SCALES)


def flattened(operands: Mapping[str, Any]) -> tuple[Arrays, Packings]:
    packed = {name: each for name, each in operands.items() if is_packed(each)}
    arrays = {**operands} | {name: each.codes for name, each in packed.items()}
    arrays |= {name + _SCALES: each.scales for name, each in packed.items()}
    return arrays, tuple((name, each.packing) for name, each in packed.items())


def folded(arrays: Mapping[str, Any], packings: Packings) -> dict[str, Any]:
    whole = {
        name: QuantizedArray(arrays[name], arrays[name + _SCALES], packing) for name, packing in packings
    }
    return {name: whole.get(name, each) for name, each in arrays.items() if name == owner(name)}


def with_packed_labels(labels: AxisLabels, operands: Mapping[str, Any], whole: Iterable[str]) -> AxisLabels:
    """The operands named in `whole` can't be split along their blocks, and so neither can the others."""
    unsplit = {labels[name][operands[name].packing.axis] for name in whole}
    scales = {name + _SCALES: labels[name] for name, each in operands.items() if is_packed(each)}
    return {
        name: tuple(None if label in unsplit else label for label in axes)
        for name, axes in {**labels, **scales}.items()
    }


def with_partial_blocks(operands: Mapping[str, Any]) -> list[str]:
    return [
        name for name, x in operands.items() if is_packed(x) and x.shape[x.packing.axis] % x.packing.block
    ]


def fit_for_mesh(
    mesh: Any, mapped: AxisLabels, labels: AxisLabels, operands: Mapping[str, Any]
) -> tuple[dict[str, Any], AxisLabels]:
    """On an Explicit mesh: with blocks that are cut to fit the shards, or else labels that keep them whole.

    `mapped` is `labels` with the axes of any maps.
    """
    assigned = mesh_axes_of_labels(mapped, flattened(operands)[0])
    cut = {
        name: in_parts(x, shard_count(mesh, assigned.get(labels[name][x.packing.axis], ())))
        for name, x in operands.items()
        if is_packed(x)
    }
    whole = [name for name, x in cut.items() if x is None]
    return {name: cut.get(name) or x for name, x in operands.items()}, with_packed_labels(
        labels, operands, whole
    )


@dataclasses.dataclass(frozen=True)
class WithPacked(Batchable):
    """An op or a stage, as `vmap` sees it. A batch is never folded into a quantised operand."""

    item: Batchable
    packings: Packings

    @property
    def results(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.item.results

    def batch_axis(self, name: str) -> int | None:
        folds = all(self.item.batch_axis(packed) is None for packed, _ in self.packings)
        return self.item.batch_axis(owner(name)) if folds else None

    def broadcasts(self, operand: str) -> bool:
        return self.item.broadcasts(operand)


def _has_native_layout(packed: QuantizedArray) -> bool:
    return (
        packed.packing.axis == -2
        and packed.dtype != FLOAT64
        and packed.size > 0
        and len({packed.dtype, packed.packing.rounded_to} - {FLOAT32}) < 2
    )


def is_read_packed(kernel: Kernel, name: str, packed: QuantizedArray) -> bool:
    return kernel.unpacks_w and name == "w" and _has_native_layout(packed)


def as_read_by(kernel: Kernel | None, operands: Mapping[str, Any], is_native: bool = False) -> Arrays:
    """With those unpacked that the kernel can't read as they are.

    Each waits for the largest other operand. Otherwise XLA would unpack it early, or keep the forward's copy.
    """
    found = dict(operands)
    names = [
        name for name, x in found.items() if is_packed(x) and not (kernel and is_read_packed(kernel, name, x))
    ]
    others = [name for name, x in found.items() if not is_packed(x) and isinstance(x.size, int)]
    last = max(others, key=lambda name: found[name].size, default=None) if kernel else None
    for name in names:
        packed = found[name]
        if is_native and _has_native_layout(packed):
            *stack, k, n = packed.shape
            inputs = {"w": jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), packed)} | (
                {"after": found[last]} if last else {}
            )
            result = {"out": ((math.prod(stack), k, n), packed.dtype)}
            found[name] = call("jaxops_unpack", inputs, result)["out"].reshape(packed.shape)
            continue
        if last:
            packed, found[last] = lax.optimization_barrier((packed, found[last]))
        found[name] = unpacked(packed)
    return found
