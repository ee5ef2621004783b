"""The cross-entropy on shards. With a split vocabulary, devices share a few numbers for each token."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.shards import AxisLabels, Shapes, with_gradients
from jaxops.backends.stage import Arrays
from jaxops.ops.cross_entropy.formulas import (
    GRADIENTS,
    STATISTICS,
    Head,
    coefficients_in,
    statistics_for,
    times,
    token_losses,
)

# From operands and the names of results.
Compute = Callable[[Arrays, Collection[str]], Arrays]


def axis_labels(head: Head, shapes: Shapes, results: Iterable[str]) -> AxisLabels:
    tokens = tuple(range(-len(shapes["labels"]), 0))
    w = ("vocab", None) if head.layer.transpose_w else (None, "vocab")
    special = with_gradients({"x": (*tokens, None), "w": w, "bias": ("vocab",)})
    return {name: special.get(name, tokens) for name in ("x", *shapes, *results)}


def _first_class(head: Head, operands: Arrays, axis: Any) -> Array:
    return lax.axis_index(axis) * head.vocab_size(operands["w"])


def over_vocabulary(
    statistics: Callable[[Arrays], Arrays], head: Head, operands: Arrays, axis: Any
) -> tuple[Arrays, Array]:
    """The whole vocabulary's statistics, and the share of each token's probability that this device has."""
    first = _first_class(head, operands, axis)
    part = statistics(operands | {"labels": operands["labels"] - first})
    here = lax.stop_gradient(part["largest"])
    found = {"largest": (largest := lax.pmax(here, axis))}
    total = lax.psum(own := jnp.exp(part["log_sum"] + (here - largest)), axis)
    found["log_sum"] = jnp.log(total)
    if "picked" in part:
        found["picked"] = lax.psum(part["picked"], axis)
    if "mean" in part:
        found["mean"] = lax.pmean(part["mean"] + (here - largest), axis)
    if "argmax" in part:
        index = jnp.where(here < largest, np.iinfo(np.int32).max, first + part["argmax"])
        found["argmax"] = lax.pmin(index, axis)
    if "is_wanted" in operands:
        found = {name: jnp.where(operands["is_wanted"], each, 0) for name, each in found.items()}
    return found, own / jnp.where(total == 0, 1, total)


def on_part_of_vocabulary(
    compute: Compute, head: Head, axis: Any, operands: Arrays, results: Collection[str]
) -> Arrays:
    """A stage's results. Its gradients are those of this device's logits alone."""
    coefficients = coefficients_in(operands)
    inputs = {name: operand for name, operand in operands.items() if name not in coefficients}
    names = [name for name in STATISTICS if name in (*results, *statistics_for(coefficients))]
    found, share = over_vocabulary(lambda arrays: compute(arrays, names), head, inputs, axis)
    found["loss"] = token_losses(coefficients, found)
    if gradients := [name for name in results if name in GRADIENTS]:
        softmax = coefficients.get("per_lse", jnp.zeros_like(share))
        if "per_square" in coefficients:
            softmax += times(2 * coefficients.pop("per_square"), found["largest"] + found["log_sum"])
        coefficients["per_lse"] = times(softmax, share)
        if "per_mean" in coefficients:
            coefficients["per_mean"] /= lax.axis_size(axis)
        labels = operands["labels"] - _first_class(head, operands, axis)
        found |= compute(inputs | coefficients | {"labels": labels}, gradients)
    return {name: found[name] for name in results}
