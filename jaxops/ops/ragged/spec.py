"""The spec of `ragged_dot`."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.linear.spec import product_bound
from jaxops.ops.ragged import oracle, ragged_dot
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, sample, turn_of
from jaxops.ops.specs.spec import Benchmark, Spec, Subject


def group_sizes(rows: int, groups: int, is_skewed: bool) -> tuple[int, ...]:
    """If skewed, the nth largest has an nth of the largest one's rows."""
    shares = [1 / (1 + 5 * group % groups) if is_skewed else 1 for group in range(groups)]
    ends = [round(rows * sum(shares[:count]) / sum(shares)) for count in range(groups + 1)]
    return tuple(ends[group + 1] - ends[group] for group in range(groups))


def _op(x: Array, w: Array, sizes: tuple[int, ...], **options: Any) -> Array:
    return ragged_dot(x, w, np.array(sizes, np.int32), **options)


def _plain(x: Array, w: Array, sizes: tuple[int, ...], policy: Any = None) -> Array:
    """What `jax.lax.ragged_dot` runs on a CPU or GPU, in a form that every transformation takes."""
    owners = np.searchsorted(np.cumsum(sizes), np.arange(len(x)), "right")
    spread = jnp.where((owners[:, None] == np.arange(len(w)))[:, :, None], x[:, None], 0)
    return spread.reshape(len(x), -1) @ w.reshape(-1, w.shape[-1])


def _oracle(sample: Sample, x: Any, w: Any, dout: Any) -> dict[str, np.ndarray]:
    results = oracle.ragged_dot(x, w, sample.options["sizes"], dout, sample.operands[0].dtype)
    return dict(zip(("out", "dx", "dw"), results, strict=True))


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    (m, n), k = shapes[turn_of(dtype)], shapes.ragged_depth
    for sizes, w_dtype in (((0, m // 3, 1, 0, m // 2), FLOAT32), ((0, m, 0), dtype)):
        operands = Operand((m, k), dtype), Operand((len(sizes), k, n), w_dtype, k**-0.5)
        yield sample(*operands, sizes=sizes, policy=f"c={dtype}", precision="highest")


def _timed(groups: int, is_skewed: bool) -> Benchmark:
    def layer(dtype: np.dtype, m: int, k: int, n: int) -> Sample:
        operands = Operand((m, k), dtype), Operand((groups, k, n), dtype, k**-0.5)
        return sample(*operands, sizes=group_sizes(m, groups, is_skewed))

    def in_torch(torch: Any, x: Any, w: Any) -> Any:
        sizes = torch.tensor(group_sizes(len(x), groups, is_skewed), device=x.device)
        return torch.nn.functional.grouped_mm(x, w, offs=sizes.cumsum(0).int())

    return Benchmark(sample=layer, rank=3, is_tuned=(groups, is_skewed) == (8, True), torch=in_torch)


def _subject(dtype: np.dtype, **options: Any) -> Subject:
    layer = sample((8, 16), Operand((4, 16, 64), dtype, 0.25), sizes=(1, 0, 4, 2), **options)
    return Subject(layer, "b.,..n->bn", ("grouped_forward", "grouped_backward"))


RAGGED_DOT = Spec(
    name="ragged_dot",
    op=_op,
    plain=_plain,
    oracle=_oracle,
    bound=product_bound,
    checked=_checked,
    subjects={
        "ragged_dot": _subject(BFLOAT16),
        "ragged_dot with a policy": _subject(FLOAT32, policy="c=bf16"),
    },
    timed={
        f"experts-{groups}{'-skewed' * is_skewed}": _timed(groups, is_skewed)
        for groups in (8, 64)
        for is_skewed in (False, True)
    },
    products=lambda x, w: [math.prod(x) * w[-1]],
)
SPECS = (RAGGED_DOT,)
