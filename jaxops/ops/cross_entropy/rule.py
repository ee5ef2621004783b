"""The forward and backward of the logits' statistics, and of their weighted sum."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.dispatch import AxisLabels, Op, Run, Shapes, Wanted
from jaxops.ops.cross_entropy.formulas import (
    COEFFICIENTS,
    PARAMETERS,
    STATISTICS,
    Head,
    coefficients_in,
    factors,
    peak,
    statistics_for,
    times,
    token_losses,
)
from jaxops.ops.cross_entropy.sharding import axis_labels, over_vocabulary
from jaxops.ops.cross_entropy.stages import CrossEntropyBackward, CrossEntropyForward, CrossEntropyStage

_INPUTS = ("x", "w", "bias")
_COEFFICIENT_OF = {"log_sum": "per_lse", "picked": "per_picked", "mean": "per_mean"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogitSums(Op):
    """Takes what its stages take. It gives any of their statistics, and "out": their losses, summed.

    If that is a scalar, its cotangent can only scale the gradients, so the forward computes them while it has
    the logits. That takes three products. Any other cotangent needs the logits again, and four.
    """

    name = "linear_cross_entropy"
    multiplies = takes_packed = True
    out_dtype_is_explicit: bool = True
    head: Head
    summed_axes: int = 0  # How many of the tokens' last axes "out" is summed over.
    may_save_gradients: bool = True  # A scan would save dw at each step.

    def _run(
        self, run: Run, kind: type[CrossEntropyStage], operands: Arrays, results: Collection[str]
    ) -> tuple[Arrays, Array | float]:
        """The loss and the gradients come in units of the largest coefficient, which is returned too.

        So a mean's divisor and a loss scale never pass through 16 bits.
        """
        coefficients = coefficients_in(operands)
        unit = peak(coefficients.values()) if coefficients else 1.0
        scaled = {name: coefficient / unit for name, coefficient in coefficients.items()}
        return run(kind(head=self.head, result_dtypes=()).giving(results), operands | scaled), unit

    def _saves_gradients(self, operands: Arrays) -> bool:
        tokens, depth = operands["labels"].shape, operands["x"].shape[-1]
        if not (self.may_save_gradients and "out" in self.results and len(tokens) == self.summed_axes):
            return False
        # For few tokens, dw is far larger than their logits.
        return not isinstance(spare := 4 * math.prod(tokens) - depth, int) or spare >= 0

    def forward(self, run: Run, operands: Arrays, perturbed: frozenset[str]) -> tuple[Arrays, Arrays]:
        gradients = [f"d{name}" for name in _INPUTS if name in perturbed and self._saves_gradients(operands)]
        learned = perturbed.intersection(COEFFICIENTS)
        kept = statistics_for(learned) if learned else set()
        names = [name for name in STATISTICS if name in kept or name in self.results]
        names += ["loss"] * ("out" in self.results) + gradients
        found, unit = self._run(run, CrossEntropyForward, operands, names)
        if "loss" in found:
            found["out"] = found["loss"].sum(tuple(range(-self.summed_axes, 0))) * unit
        saved = {name: found[name] for name in (*kept, *gradients)}
        if gradients:
            counts = jnp.stack([(each != 0).any() for each in coefficients_in(operands).values()]).any()
            saved["unit"] = jnp.where(counts, unit, 0)
        if not gradients or any(name in _COEFFICIENT_OF for name in self.results):
            saved |= operands
        return {name: found[name] for name in self.results}, saved

    def backward(self, run: Run, saved: Arrays, cotangents: Arrays, wanted: Wanted) -> Arrays:
        inputs, gradients = [name for name in _INPUTS if name in wanted], {}
        coefficients = {per: cotangents[name] for name, per in _COEFFICIENT_OF.items() if name in cotangents}
        if "out" in cotangents:
            dout = cotangents["out"]
            dloss = lax.expand_dims(dout, range(dout.ndim, dout.ndim + self.summed_axes))
            gradients = {name: dloss * factors(saved)[name] for name in COEFFICIENTS if name in wanted}
            if "unit" in saved and not coefficients:
                return gradients | {name: saved[f"d{name}"] * times(saved["unit"], dout) for name in inputs}
            for name, coefficient in coefficients_in(saved).items():
                coefficients[name] = coefficients.get(name, 0) + times(coefficient, dloss)
        if not (inputs and coefficients):
            return gradients
        operands = {name: saved[name] for name in (*_INPUTS, "labels", "is_wanted") if name in saved}
        found, unit = self._run(run, CrossEntropyBackward, operands | coefficients, [f"d{x}" for x in inputs])
        return gradients | {name: found[f"d{name}"] * unit for name in inputs}

    def in_loop(self) -> Op:
        return dataclasses.replace(self, may_save_gradients=False)

    def in_dtype(self, dtype: Any) -> Op:
        head = dataclasses.replace(self.head, layer=self.head.layer.in_dtype(dtype))
        return dataclasses.replace(self, head=head)

    @property
    def asks_for_precision(self) -> bool:
        return self.head.layer.asks_for_precision

    @property
    def compute_dtype(self) -> Any:
        return self.head.layer.compute_dtype

    def rounds(self, operand: str) -> bool:
        return operand in ("x", "w")

    def batch_axis(self, name: str) -> int | None:
        return None if name in PARAMETERS else 0

    def labels(self, shapes: Shapes) -> AxisLabels:
        labels = axis_labels(self.head, shapes, self.results)
        return {**labels, "out": labels["labels"][: len(shapes["labels"]) - self.summed_axes]}

    def summed_over_devices(self, array: Array, mesh_axes: Mapping[Hashable, Any]) -> Array:
        names = [name for axis in range(-self.summed_axes, 0) for name in mesh_axes.get(axis, ())]
        return lax.psum(array, tuple(names)) if names else array

    def on_shards(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, mesh_axes: Mapping[Hashable, Any]
    ) -> Arrays:
        if "vocab" in mesh_axes:
            results = self._on_parts_of_the_vocabulary(call, operands, mesh_axes["vocab"])
        else:
            results = dict(call(self, operands))
        if "out" in results:
            results["out"] = self.summed_over_devices(results["out"], mesh_axes)
        return results

    def _on_parts_of_the_vocabulary(
        self, call: Callable[[Op, Arrays], Arrays], operands: Arrays, axis: Any
    ) -> Arrays:
        """Devices share a few numbers for each token. The softmax needs them, so this takes four products."""
        coefficients = coefficients_in(operands)
        names = statistics_for(coefficients) | set(self.results) - {"out"}
        op = dataclasses.replace(self, results=tuple(sorted(names)))
        inputs = {name: operand for name, operand in operands.items() if name not in coefficients}
        found, _ = over_vocabulary(functools.partial(call, op), self.head, inputs, axis)
        if "out" in self.results:
            found["out"] = token_losses(coefficients, found).sum(tuple(range(-self.summed_axes, 0)))
        return {name: found[name] for name in self.results}
