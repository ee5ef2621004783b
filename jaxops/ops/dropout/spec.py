"""The spec of `dropout`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.base.dtypes import FLOAT32
from jaxops.ops.dropout import dropout, oracle
from jaxops.ops.specs.bounds import require
from jaxops.ops.specs.samples import HUGE, MATRIX, Operand, Sample, SampleSizes, sample, special, turn_of
from jaxops.ops.specs.spec import Benchmark, Spec, Subject

_KEY = np.array([0x243F6A88, 0x85A308D3], np.uint32)
_RATE = 0.1


def _dropout(x: Array, rate: float = _RATE, key: Any = _KEY, **options: Any) -> Array:
    return dropout(x, rate, key=key, **options)


def _oracle(sample: Sample, x: np.ndarray, dout: np.ndarray) -> dict[str, np.ndarray]:
    rate = sample.options["rate"]
    kept = oracle.mask(_KEY, x.shape, rate)
    return {"out": np.where(kept, x / (1 - rate), 0), "dx": np.where(kept, dout / (1 - rate), 0)}


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    for turn in (turn_of(dtype), turn_of(dtype) + 1):
        yield Sample((special(shapes[turn], dtype),), {"rate": float(np.float32(_RATE))}, cotangent=special)


def _bernoulli(x: Array, key: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - _RATE, x.shape), x / (1 - _RATE), 0)


def _dropped_like(inputs: Sequence[Array], out: Array) -> list[Array]:
    """Each contender draws its own mask. Its output shows that, since no element of x is 0."""
    dropped = float(jnp.mean(out == 0))
    require(
        abs(dropped - _RATE) <= 5 * (_RATE / out.size) ** 0.5 + 2**-16,
        f"{dropped:.2%} of the elements were dropped",
    )
    return [jnp.where(out != 0, array / (1 - _RATE), 0) for array in inputs]


DROPOUT = Spec(
    name="dropout",
    op=_dropout,
    plain=lambda x, rate: x * oracle.mask(_KEY, x.shape, rate).astype(x.dtype) / (1 - rate),
    oracle=_oracle,
    checked=_checked,
    subjects={"dropout": Subject(sample((8, 6, 64), rate=0.25), "b.c->b.c", ("dropout",) * 2)},
    compiled={
        "dropout": sample(MATRIX),
        "dropout 1-D": sample(Operand((3000001,), FLOAT32)),
        "dropout shared rows": sample((8, 1000, 768), broadcast_dims=(1,)),
        "dropout shared columns": sample(MATRIX, broadcast_dims=(1,)),
        "dropout huge": sample(HUGE),
    },
    timed={
        "dropout": Benchmark(
            sample=lambda dtype, *shape: sample(Operand(shape, dtype)),
            torch=lambda torch, x: torch.nn.functional.dropout(x, _RATE),
            joins_stream=True,
            keyed=_bernoulli,
            expected=_dropped_like,
        )
    },
    backward_reads_operands=False,
)
SPECS = (DROPOUT,)
