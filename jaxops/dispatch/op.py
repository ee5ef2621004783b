"""What an op tells the dispatch layer."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax

from jaxops.kernels.stage import Arrays, Stage

Run = Callable[[Stage, Arrays], Arrays]
# The gradients to compute, by operand. The dtype is float32 where a sum across devices follows.
Wanted = Mapping[str, jax.ShapeDtypeStruct]
Labels = Mapping[str, tuple[Hashable, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """The static arguments of one call, with its rules.

    Its dtypes must not depend on its operands', which are widened when `vmap` will sum their gradients.
    """

    name: ClassVar[str]
    results: tuple[str, ...] = ("out",)

    @abc.abstractmethod
    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        """The results, and what the gradients of the `perturbed` operands will need."""

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        """Gradients by operand. Cotangents that are known to be zero are left out."""
        raise NotImplementedError

    @abc.abstractmethod
    def labels(self, ranks: Mapping[str, int]) -> Labels:
        """Names the axes of operands and results, as einsum does. Those labelled None are never sharded.

        Where operands are sharded differently, the one listed first stays as it is.
        """

    def batch_axis(self, name: str) -> int | None:
        """Where an operand or result can take one more batch dimension, if it can."""
        return 0

    def on_shards(
        self, call: Callable[["Op", Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        """Runs on local shards, given the mesh axes of each sharded label. `call` runs an op locally."""
        return call(self, operands)
