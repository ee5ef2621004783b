"""The forward and backward of a tiled function. It saves its operands, and nothing of its large values."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT32
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted, by_operand, gradient_dtypes
from jaxops.dispatch.batching import vectorised
from jaxops.ops.tiled.extremes import differentiable_over_devices
from jaxops.ops.tiled.stages import TiledBackward, TiledForward, wide
from jaxops.ops.tiled.work import Rowwise, ties_of


def _inexact(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """JAX may call integers perturbed, as in a loop's carry."""
    return {name: each for name, each in arrays.items() if jnp.issubdtype(each.dtype, jnp.inexact)}


@dataclasses.dataclass(frozen=True)
class _Mapped:
    compute: Callable[[Arrays], Arrays]
    names: frozenset[str]

    def __call__(self, operands: Arrays) -> Arrays:
        return vectorised(self.compute, (self.names,), operands)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiled(Op):
    """If there is a `total`, the forward computes its gradients while it has each block.

    Should another result have a cotangent too, the backward runs the blocks again, and JAX drops that work.
    """

    name = "tiled"
    reads_exactly = spreads_rows = takes_packed = True
    out_dtype_is_explicit: bool = True
    work: Rowwise

    @classmethod
    def of(cls, work: Rowwise) -> "Tiled":
        return cls(work=work, results=(*dict(work.dtypes), *map(ties_of, work.extremes)))

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        work, perturbed = self.work, frozenset(_inexact({name: operands[name] for name in perturbed}))
        early = {
            f"d{name}": wide(x.dtype) for name, x in operands.items() if work.total and name in perturbed
        }
        dtypes = dict.fromkeys(self.results, FLOAT32) | dict(work.dtypes) | early
        stage = TiledForward(
            work=work,
            perturbed=tuple(sorted(perturbed)),
            recomputes=bool(perturbed and not early),
            result_dtypes=tuple(dtypes.items()),
        )
        found = run(stage, operands)
        return {name: found[name] for name in self.results}, operands | {name: found[name] for name in early}

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        work, wanted = self.work, _inexact(wanted)
        if list(cotangents) == [work.total]:
            (scale,) = cotangents.values()
            return {name: (each := saved[f"d{name}"]) * scale.astype(each.dtype) for name in wanted}
        operands = {name: saved[name] for name, _ in work.labelled if name in saved}
        stage = TiledBackward(
            work=work,
            perturbed=tuple(sorted(wanted)),
            recomputes=True,
            result_dtypes=gradient_dtypes(wanted, tuple(operands)),
        )
        return by_operand(run(stage, operands | {f"d{name}": each for name, each in cotangents.items()}))

    def in_loop(self) -> Op:
        return dataclasses.replace(self, work=dataclasses.replace(self.work, total=None))

    def with_vmap_inside(self, mapped: frozenset[str], size: int) -> Op | None:
        """A rule that the examples share must see the sum of their cotangents."""
        work = self.work
        if not any(map(mapped.isdisjoint, work.before_rules)):
            return None
        longer = mapped.union(self.results)
        labelled = tuple(
            (name, (None, *labels) if name in longer else labels) for name, labels in work.labelled
        )
        changes = {"compute": _Mapped(work.compute, mapped), "labelled": labelled, "width": work.width * size}
        return dataclasses.replace(self, work=dataclasses.replace(work, **changes))  # type: ignore[arg-type]

    @property
    def compute_dtype(self) -> Any:
        return self.work.compute_dtype

    def rounds(self, operand: str) -> bool:
        return operand in self.work.rounded

    def batch_axis(self, name: str) -> None:
        return None

    def labels(self, shapes: Shapes) -> AxisLabels:
        return {name: axes for name, axes in self.work.labels.items() if name in (*shapes, *self.results)}

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        found = dict(call(self, operands))
        for name, end in self.work.ends:
            if axes := self.work.split_along(name, mesh_axes):
                if name in self.work.extremes:
                    found[name] = differentiable_over_devices(end, found[name], found[ties_of(name)], axes)
                    name = ties_of(name)
                found[name] = lax.psum(found[name], axes)
        return found
