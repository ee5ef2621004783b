"""The spec of `dot_product_attention`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.backends.stage import Shape
from jaxops.base.dtypes import BFLOAT16, FLOAT64
from jaxops.ops.attention import dot_product_attention, oracle
from jaxops.ops.specs.bounds import Bound, product
from jaxops.ops.specs.float64 import sum_to
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, sample, turn_of
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject


def _plain(query: Array, key: Array, value: Array, is_causal: bool = False) -> Array:
    if query.dtype != FLOAT64:  # JAX's softmax is float32 whatever the dtype.
        return jax.nn.dot_product_attention(query, key, value, is_causal=is_causal)
    *batch, queries, heads, size = query.shape
    groups = query.reshape(*batch, queries, key.shape[-2], heads // key.shape[-2], size)
    scores = jnp.einsum("...tkgh,...skh->...kgts", groups, key) * size**-0.5
    if is_causal:
        scores = jnp.where(jnp.tri(queries, key.shape[-3], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("...kgts,...skh->...tkgh", jax.nn.softmax(scores), value).reshape(query.shape)


def _torch(is_causal: bool, torch: Any, *factors: Any) -> Any:
    by_head = (factor.transpose(1, 2) for factor in factors)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=is_causal).transpose(1, 2)


def _oracle(sample: Sample, *inputs: np.ndarray) -> dict[str, np.ndarray]:
    query, key, value, *bias, dout = inputs
    exact = oracle.attention(query, key, value, dout, *bias, **sample.options)
    return dict(list(exact.items())[: 1 + len(sample.operands)])


def _bound(expected: Expected) -> Bound:
    return product(sum_to(expected.exact, expected.shape), expected.dtype, expected.sample.operands[0].dtype)


def _sample(dtype: np.dtype, query: Shape, key: Shape, *others: Shape, **options: Any) -> Sample:
    """The others are the value and the bias."""
    return sample(*(Operand(shape, dtype) for shape in (query, key, *(others or [key]))), **options)


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    """Splash attention takes all but the last, which has a bias."""
    length, (queries, keys) = 2 * max(shapes.depth // 2, 128), shapes.ragged
    query, key, exactly = (2, length, 4, 64), (2, length, 2, 64), {"precision": "highest"}
    window = {"local_window_size": (length // 3, 0), "scale": 0.1}
    yield _sample(
        dtype, query, key, is_causal=turn_of(dtype) != 1, **(window if dtype == BFLOAT16 else {}), **exactly
    )
    if dtype == BFLOAT16:
        ids = np.arange(length)[None] // 100
        yield _sample(dtype, (1, length, 1, 128), (1, length, 1, 128), soft_cap=2.0, segment_ids=ids)
        is_token = np.arange(length) >= np.array([length // 3, length])[:, None, None, None]
        yield _sample(dtype, query, key, mask=is_token, is_causal=True)
    yield _sample(
        dtype,
        (2, queries, 2, 24),
        (2, keys, 1, 24),
        (2, keys, 1, 40),
        (1, 2, queries, keys),
        query_seq_lengths=(queries, queries // 2),
        key_value_seq_lengths=(keys - 1, 0 if turn_of(dtype) else 3),
        **exactly,
    )


def _timed(is_causal: bool) -> Benchmark:
    def of(dtype: np.dtype, *shape: int) -> Sample:
        return _sample(dtype, shape, shape, is_causal=is_causal)

    return Benchmark(
        sample=of,
        rank=4,
        share=0.5 if is_causal else 1,
        is_tuned=is_causal,
        torch=functools.partial(_torch, is_causal),
    )


SPECS = (
    Spec(
        name="dot_product_attention",
        op=dot_product_attention,
        plain=_plain,
        oracle=_oracle,
        bound=_bound,
        checked=_checked,
        subjects={
            "dot_product_attention": Subject(
                _sample(BFLOAT16, (8, 6, 8, 16), (8, 6, 4, 16), is_causal=True),
                "b.n.,b.n.,b.n.->b.n.",
                ("attention_forward", "attention_backward"),
            )
        },
        timed={"attention": _timed(False), "causal-attention": _timed(True)},
        products=lambda query, key, *_: [math.prod(query) * key[-3]] * 2,
    ),
)
