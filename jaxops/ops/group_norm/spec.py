"""The spec of `group_norm`. A batch norm has the same stages, with the whole batch as one example."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import FLOAT32
from jaxops.ops.activations.plain import PLAIN_ACTIVATIONS
from jaxops.ops.group_norm import group_norm, oracle
from jaxops.ops.norm.spec import bound_of
from jaxops.ops.specs.bounds import Bound
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, sample, turn_of
from jaxops.ops.specs.spec import Expected, Spec, Subject


def _op(x: Array, scale: Array, bias: Array, residual: Array, **options: Any) -> Array:
    return group_norm(x, scale, bias, residual=residual, **options)


def _plain(x: Array, scale: Array, bias: Array, residual: Array, groups: int, activation: Any) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, FLOAT32)).reshape(*x.shape[:2], groups, -1)
    wide = wide - wide.mean((1, 3), keepdims=True)
    unit = wide * lax.rsqrt(jnp.square(wide).mean((1, 3), keepdims=True) + 1e-6)
    return PLAIN_ACTIVATIONS[activation](unit.reshape(x.shape) * scale + bias + residual).astype(x.dtype)


def _oracle(sample: Sample, *inputs: Any) -> dict[str, np.ndarray]:
    return oracle.group_norm(*inputs, **sample.options)[0]


def _bound(expected: Expected) -> Bound:
    inputs: Any = expected.inputs
    sizes = oracle.group_norm(*inputs, **expected.sample.options)[1][expected.name]
    return bound_of(expected.exact, sizes, expected.shape, expected.dtype)


def _shift(values: np.ndarray) -> None:
    values += 300


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    groups, activation = [(8, "relu"), (1, None), (40, "silu")][turn_of(dtype)]
    vector, shape = Operand((40,), FLOAT32), (3, 301, 40)
    x = Operand(shape, dtype, 4, edit=_shift)
    yield sample(x, vector, vector, Operand(shape, dtype), groups=groups, activation=activation)


_SUBJECT = sample((8, 6, 24), (24,), (24,), (8, 6, 24), groups=4, activation="silu")
SPECS = (
    Spec(
        name="group_norm",
        op=_op,
        plain=_plain,
        oracle=_oracle,
        bound=_bound,
        checked=_checked,
        subjects={
            "group_norm": Subject(_SUBJECT, "b..,.,.,b..->b..", ("group_norm_forward", "group_norm_backward"))
        },
    ),
)
