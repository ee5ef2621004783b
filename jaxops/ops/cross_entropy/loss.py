"""The loss of `linear_cross_entropy`, as a weighted sum of the logits' statistics."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch import Op
from jaxops.ops.cross_entropy.rule import LogitSums


def is_class(labels: Array, vocab_size: int) -> Array:
    """Labels may be of any integer dtype, even one that can't hold `vocab_size`."""
    if isinstance(vocab_size, int) and vocab_size > np.iinfo(labels.dtype).max:
        return labels >= 0
    return (labels >= 0) & (labels < vocab_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(LogitSums):
    """x, w, [bias], labels, [weights] -> out

    The steps around the kernel are inside the op, so that autocast leaves them in float32.
    """

    ignore_index: int | None
    label_smoothing: float
    z_loss: float
    is_mean: bool
    axis_name: Hashable | None

    def _is_wanted(self, labels: Array) -> Array:
        limits = np.iinfo(labels.dtype)
        if self.ignore_index is None or not limits.min <= self.ignore_index <= limits.max:
            return jnp.ones_like(labels, bool)
        return labels != np.array(self.ignore_index, labels.dtype)

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        if self.axis_name is not None:
            named = self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)
            mesh_axes = {**mesh_axes, "vocab": (*named, *mesh_axes.get("vocab", ()))}
        vocab_size = self.head.vocab_size(operands["w"]) * lax.axis_size(mesh_axes.get("vocab", ()))
        labels, dtype, axes = operands["labels"], self.head.dtype, tuple(range(-self.summed_axes, 0))
        is_wanted, is_valid = self._is_wanted(labels), is_class(labels, vocab_size)
        weights = jnp.where(is_wanted, operands.get("weights", np.ones((), dtype)).astype(dtype), 0)

        terms = {
            "per_lse": 1.0,
            "per_picked": self.label_smoothing - 1.0,
            "per_mean": -self.label_smoothing,
            "per_square": self.z_loss,
        }
        inputs = {name: operand for name, operand in operands.items() if name != "weights"}
        inputs |= {"labels": jnp.where(is_valid, labels.astype(np.int32), -1), "is_wanted": is_wanted}
        inputs |= {name: factor * weights for name, factor in terms.items() if factor}
        sums = LogitSums(
            head=self.head, summed_axes=self.summed_axes, may_save_gradients=self.may_save_gradients
        )
        out = sums.on_shards(call, inputs, mesh_axes)["out"]

        faults = jnp.where(is_wanted & ~is_valid, np.array(np.nan, dtype), 0)
        out += self.summed_over_devices(faults.sum(axes), mesh_axes)
        if self.is_mean:
            total = self.summed_over_devices(weights.sum(axes), mesh_axes)
            out *= jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))
        return {"out": out}
