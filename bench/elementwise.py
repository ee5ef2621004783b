"""The ops that multiply no matrices."""

import functools
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxops
from bench.case import Case, Shape, torch_module

RATE = 0.1


def _plain_dropout(x: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x / (1 - RATE), 0)


def cases(dtype: str, shape: Shape) -> Iterator[Case]:
    rows, cols = shape
    matrix, row, column = (shape, 1.0), ((cols,), 1.0), ((rows, 1), 1.0)
    case = functools.partial(Case, shape=shape, dtype=dtype)
    yield case(
        "swiglu",
        arguments=[matrix] * 2,
        ours=jaxops.swiglu,
        plain=lambda gate, up: jax.nn.silu(gate) * up,
        torch=lambda gate, up: torch_module().nn.functional.silu(gate) * up,
    )
    yield case(
        "geglu",
        arguments=[matrix] * 2,
        ours=jaxops.geglu,
        plain=lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
        torch=lambda gate, up: torch_module().nn.functional.gelu(gate) * up,
    )
    yield case(
        "multiply-row", arguments=[matrix, row], ours=jaxops.multiply, plain=jnp.multiply, torch=operator.mul
    )
    yield case(
        "dropout",
        arguments=[matrix],
        ours=lambda x, key: jaxops.dropout(x, RATE, key=key),
        plain=_plain_dropout,
        torch=lambda x: torch_module().nn.functional.dropout(x, RATE),
        rate=RATE,
        backward_reads_arguments=False,
    )
    yield case(
        "glu",
        arguments=[((rows, cols + cols % 2), 1.0)],
        ours=jaxops.glu,
        plain=jax.nn.glu,
        torch=lambda x: torch_module().nn.functional.glu(x),
    )
    yield case(
        "divide-row",
        arguments=[matrix, row],
        ours=jaxops.divide,
        plain=jnp.divide,
        torch=operator.truediv,
        least_magnitude=0.5,
    )
    case = functools.partial(case, backward_reads_arguments=False)
    yield case("add-row", arguments=[matrix, row], ours=jaxops.add, plain=jnp.add, torch=operator.add)
    yield case(
        "subtract-column",
        arguments=[matrix, column],
        ours=jaxops.subtract,
        plain=jnp.subtract,
        torch=operator.sub,
    )
    yield case(
        "concatenate",
        arguments=[((rows, -(-cols // 2)), 1.0)] * 2,
        ours=lambda *arrays: jaxops.concatenate(arrays, 1),
        plain=lambda *arrays: jnp.concatenate(arrays, 1),
        torch=lambda *arrays: torch_module().cat(arrays, 1),
    )
