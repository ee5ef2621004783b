"""The spec of `linear_cross_entropy`. Operands are floats, so the labels follow from the shapes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Shape
from jaxops.base.dtypes import BFLOAT16, FLOAT32, working_dtype
from jaxops.ops.cross_entropy import linear_cross_entropy, oracle
from jaxops.ops.specs.bounds import Bound, product
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, sample, turn_of
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject

_STRIDE = 7919  # A prime, so that the labels reach every class.


def _labels(arrays: Any, tokens: Shape, vocab_size: int) -> Any:
    return (arrays.arange(math.prod(tokens)).reshape(tokens) * _STRIDE + (vocab_size - 1)) % vocab_size


def _words(w: Any, transpose_w: bool = False, axis_name: Any = None, **_: Any) -> int:
    return w.shape[not transpose_w] * (lax.axis_size(axis_name) if axis_name else 1)


def _op(x: Array, w: Array, bias: Array | None = None, **options: Any) -> Array:
    return linear_cross_entropy(x, w, _labels(jnp, x.shape[:-1], _words(w, **options)), bias=bias, **options)


def _plain(
    x: Array,
    w: Array,
    bias: Array | None = None,
    reduction: str = "mean",
    axis_name: Any = None,
    out_sharding: Any = None,
) -> Array:
    z = (x @ w if bias is None else x @ w + bias).astype(working_dtype(x.dtype))
    labels = _labels(jnp, x.shape[:-1], _words(w, axis_name=axis_name))[..., None]
    if axis_name:
        largest = lax.pmax(lax.stop_gradient(z).max(-1, keepdims=True), axis_name)
        is_label = labels == jnp.arange(w.shape[1]) + lax.axis_index(axis_name) * w.shape[1]
        parts = jnp.exp(z - largest).sum(-1), jnp.where(is_label, z - largest, 0).sum(-1)
        total, picked = lax.psum(parts, axis_name)
        losses = jnp.log(total) - picked
    elif out_sharding is not None:  # A gather along a sharded axis is an error.
        losses = jax.nn.logsumexp(z, -1) - jnp.where(labels == jnp.arange(w.shape[1]), z, 0).sum(-1)
    else:
        losses = jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels, -1)[..., 0]
    return losses.mean() if reduction == "mean" else losses


def _torch(torch: Any, x: Any, w: Any) -> Any:
    return torch.nn.functional.cross_entropy(
        (x @ w).float(), _labels(torch, x.shape[:-1], w.shape[1]).to(x.device)
    )


def _oracle(sample: Sample, x: np.ndarray, w: np.ndarray, *rest: np.ndarray) -> dict[str, np.ndarray]:
    options = {name: value for name, value in sample.options.items() if name != "precision"}
    labels = _labels(np, x.shape[:-1], _words(w, **options))
    results = oracle.linear_cross_entropy(
        x, w, labels, rest[-1], rest[0] if len(rest) > 1 else None, **options
    )
    return dict(list(results.items())[: 1 + len(sample.operands)])


def _bound(expected: Expected) -> Bound:
    is_exact = expected.name == "out"
    return product(expected.exact, expected.dtype, FLOAT32 if is_exact else expected.sample.operands[0].dtype)


def _sample(dtype: np.dtype, tokens: Shape, k: int, n: int, bias: bool = False, **options: Any) -> Sample:
    w = Operand((n, k) if options.get("transpose_w") else (k, n), dtype, k**-0.5)
    call = sample(Operand((*tokens, k), dtype), w, *[Operand((n,), dtype)] * bias, **options)
    return dataclasses.replace(call, result_dtypes=(FLOAT32,))


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    (m, n), (rows, vocab_size) = shapes[turn_of(dtype)], shapes[turn_of(dtype) + 1]
    every_option = {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 3.0, "ignore_index": vocab_size - 1}
    yield _sample(dtype, (m,), shapes.depth, n, reduction="sum", transpose_w=True, precision="highest")
    yield _sample(
        dtype,
        (rows,),
        shapes.ragged_depth,
        vocab_size,
        True,
        reduction="none",
        precision="highest",
        **every_option,
    )


SPECS = (
    Spec(
        name="linear_cross_entropy",
        op=_op,
        plain=_plain,
        oracle=_oracle,
        bound=_bound,
        checked=_checked,
        subjects={
            "linear_cross_entropy": Subject(
                _sample(BFLOAT16, (8, 3), 16, 64, True, reduction="none"),
                "b..,.n,n->b.",
                ("cross_entropy_forward", "cross_entropy_backward"),
            )
        },
        timed={
            "cross-entropy": Benchmark(
                sample=lambda dtype, m, k, n: _sample(dtype, (m,), k, n), rank=3, torch=_torch
            )
        },
        products=lambda x, w, *_: [math.prod(x[:-1]) * math.prod(w)],
    ),
)
