"""The statistics of each token's logits, and the gradients of a weighted sum of them, on whole arrays."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Arrays
from jaxops.base.dtypes import FLOAT16, working_dtype
from jaxops.ops.linear.layer import Layer
from jaxops.ops.linear.xla import contract, forward_product, plus

# The logits' logsumexp is largest + log_sum, and log_sum has all of its derivative. `picked` is the logit of
# the label, or 0 if there is none such. `mean` is that of the logits less the largest.
STATISTICS = ("largest", "log_sum", "picked", "mean", "argmax")
# A token's loss is the sum of these times their `factors`. Only the last two of those depend on an offset
# that the logits share, so no large terms have to cancel.
COEFFICIENTS = ("per_lse", "per_picked", "per_mean", "per_square", "per_largest")
GRADIENTS = ("dx", "dw", "dbias")
PARAMETERS = ("w", "bias", "dw", "dbias")  # Every other array has the tokens' axes first.

# Three terms of this size fit in float16, and a probability of 2**-28 is still a normal number.
_FLOAT16_PEAK = 2.0**14


@dataclasses.dataclass(frozen=True)
class Head:
    """The logits are `cap * tanh(scale * u)`, or else `scale * u`, where u is `x @ w + bias`."""

    layer: Layer
    scale: float = 1.0
    cap: float | None = None
    rules_out: bool = False  # Whether a bias of -inf gives -inf even under a cap.
    padding: int = 0  # How many of the last columns are no classes.

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.layer.compute_dtype)

    def vocab_size(self, w: Array) -> int:
        return w.shape[not self.layer.transpose_w] - self.padding


def coefficients_in(arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in COEFFICIENTS if name in arrays}


def statistics_for(coefficients: Iterable[str]) -> set[str]:
    return {"largest", "log_sum"} | {name.removeprefix("per_") for name in coefficients} & {"picked", "mean"}


def factors(statistics: Arrays) -> Arrays:
    """What each coefficient multiplies, of those that the statistics give."""
    largest, log_sum = statistics["largest"], statistics["log_sum"]
    found = {"per_lse": log_sum, "per_square": jnp.square(largest + log_sum), "per_largest": largest}
    if "picked" in statistics:
        found["per_picked"] = statistics["picked"] - largest
    return found | ({"per_mean": statistics["mean"]} if "mean" in statistics else {})


def times(coefficient: Array, factor: Array) -> Array:
    """A factor that isn't finite does no harm where it doesn't count."""
    return coefficient * jnp.where(jnp.isfinite(factor) | (coefficient != 0), factor, 0)


def token_losses(coefficients: Arrays, statistics: Arrays) -> Array:
    terms = factors(statistics)
    losses = (times(coefficient, terms[name]) for name, coefficient in coefficients.items())
    return sum(losses, jnp.zeros_like(statistics["largest"]))


def peak(arrays: Collection[Array], of_each: bool = False) -> Array:
    """The largest finite magnitude, or 1 in place of 0. It is for scaling, and has no derivative."""
    sizes = (jnp.where(jnp.isfinite(each), jnp.abs(each), 0) for each in map(lax.stop_gradient, arrays))
    largest = functools.reduce(jnp.maximum, sizes)
    largest = largest if of_each else largest.max(initial=0)
    return jnp.where(largest > 0, largest, 1)


def _logits(head: Head, x: Array, w: Array, bias: Array | None) -> tuple[Array, Array | float]:
    """And the slope of the cap."""
    u = plus(forward_product(head.layer, x, w), bias).astype(head.dtype) * head.scale
    if head.cap is None:
        return u, 1.0
    tanh = jnp.tanh(u)
    z = head.cap * tanh
    if head.rules_out and bias is not None:
        z = plus(z, jnp.where(jnp.isneginf(bias), bias, 0))
    return z, 1 - tanh * tanh


def _gradients(head: Head, x: Array, w: Array, dz: Array, sizes: Array, results: Collection[str]) -> Arrays:
    """`sizes` bounds each row of `dz`, which float16 must have scaled before it is rounded."""
    layer, tokens, found = head.layer, tuple(range(x.ndim - 1)), {}
    is_narrow = layer.compute_dtype == FLOAT16
    if "dx" in results:
        unit = sizes[..., None] / _FLOAT16_PEAK if is_narrow else 1
        found["dx"] = unit * contract(layer, ((dz.ndim - 1,), (int(not layer.transpose_w),)), dz / unit, w)
    if "dw" in results:
        unit = sizes.max(initial=0) / _FLOAT16_PEAK if is_narrow else 1
        pair = (dz / unit, x) if layer.transpose_w else (x, dz / unit)
        found["dw"] = unit * contract(layer, (tokens, tokens), *pair)
    if "dbias" in results:
        found["dbias"] = dz.sum(tokens)
    return {name: gradient * (head.scale * (head.cap or 1)) for name, gradient in found.items()}


def on_whole_arrays(head: Head, operands: Arrays, results: Collection[str]) -> Arrays:
    def if_wanted(array: Array) -> Array:
        if "is_wanted" not in operands:
            return array
        is_wanted = operands["is_wanted"]
        return jnp.where(lax.expand_dims(is_wanted, range(is_wanted.ndim, array.ndim)), array, 0)

    x, w = if_wanted(operands["x"]), operands["w"]
    coefficients = {name: if_wanted(operands[name]) for name in COEFFICIENTS if name in operands}
    z, slope = _logits(head, x, w, operands.get("bias"))
    columns = lax.broadcasted_iota(np.int32, z.shape, z.ndim - 1)
    is_label = columns == operands["labels"][..., None]
    is_class = columns < head.vocab_size(w) if head.padding else None
    if is_class is not None:
        z, is_label = jnp.where(is_class, z, -np.inf), is_label & is_class
    # It is finite even where every logit is -inf, as in a shard of padding.
    largest = jnp.maximum(lax.stop_gradient(z).max(-1), jnp.finfo(z.dtype).min)
    exponentials = jnp.exp(shifted := z - largest[..., None])
    total = exponentials.sum(-1)
    statistics = {
        "largest": largest,
        "log_sum": jnp.log(total),
        "picked": jnp.where(is_label, z, 0).sum(-1),
        "mean": shifted.sum(-1, where=is_class) / head.vocab_size(w),
        "argmax": lax.argmax(z, z.ndim - 1, np.int32),
    }
    statistics["loss"] = token_losses(coefficients, statistics)
    found = {name: if_wanted(statistics[name]) for name in results if name in statistics}
    if found.keys() >= set(results):
        return found

    softmax, picked, mean, square = (
        coefficients.get(name, jnp.zeros_like(total)) for name in COEFFICIENTS[:4]
    )
    if "per_square" in coefficients:
        softmax += 2 * square * (largest + statistics["log_sum"])
    dz = exponentials * (softmax / jnp.where(total == 0, 1, total))[..., None]
    dz += jnp.where(is_label, picked[..., None], 0) + mean[..., None] / head.vocab_size(w)
    sizes = peak([softmax, picked, mean], of_each=True)
    is_live = (softmax != 0) | (picked != 0) | (mean != 0)
    sizes = jnp.where(is_live, sizes, peak([softmax, picked, mean]))
    return found | _gradients(head, x, w, dz * slope, sizes, results)
