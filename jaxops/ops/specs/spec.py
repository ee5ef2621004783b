"""The one description of an op that the device check, the tests, the compiles and the benchmark all read."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.backends.stage import Shape
from jaxops.ops.specs.bounds import Bound, summed
from jaxops.ops.specs.samples import Sample, SampleSizes


@dataclasses.dataclass(frozen=True)
class Expected:
    """One result or gradient of a sample."""

    name: str
    exact: np.ndarray  # From the oracle.
    shape: Shape
    dtype: np.dtype
    sample: Sample
    inputs: Sequence[np.ndarray]  # As the oracle got them.


def with_gradients(fn: Callable[..., Any], count: int, inputs: Sequence[Any], **keywords: Any) -> list[Any]:
    """The results and every gradient. After `count` operands come the cotangents."""
    results, pullback = jax.vjp(lambda *operands: jax.tree.leaves(fn(*operands, **keywords)), *inputs[:count])
    return [*results, *pullback(list(inputs[count:]))]


def rounded_once(expected: Expected) -> Bound:
    return summed(expected.exact, expected.shape, expected.dtype)


@dataclasses.dataclass(frozen=True)
class Subject:
    """A small sample, to put through every transformation and sharding.

    `axes` is like einsum's "b.k,kn->b.n", with these letters, or a dot for an axis that stays whole:

    - b, the batch: of size 8, and first in each array that has it;
    - k and n, features going in and coming out, and h, hidden ones;
    - c, the columns of an elementwise op.

    If a letter is missing from the results, `op` and `plain` must take the `axis_name` that it is sharded
    over, and `plain` an `out_sharding`.
    """

    sample: Sample
    axes: str
    # The native calls of its forward and backward. None if a stage has no native kernel.
    native_calls: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark:
    sample: Callable[..., Sample]  # From a dtype and `rank` sizes.
    rank: int = 2  # 3 for M, K and N, 2 for rows and columns, and 4 for a batch of heads.
    share: float = 1  # Of the products' work, what a mask leaves.
    is_tuned: bool = True  # Unless its stages are those of other benchmarks.
    # The neighbours that XLA would fuse it with, for `tune`: a residual sum after it in each pass, and the
    # forward again beside the backward.
    joins_stream: bool = False
    is_recomputed: bool = False
    torch: Callable[..., Any]  # The same in PyTorch. It gets the module, and then the operands.
    # For an op that draws random numbers: what users would write in place of `plain`, which like `op` gets
    # a `key`, and the results and gradients that are right for these inputs, given a contender's output.
    keyed: Callable[..., jax.Array] | None = None
    expected: Callable[[Sequence[jax.Array], jax.Array], list[jax.Array]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    # Each takes a sample's operands and options, and returns an array or a tuple of them. `plain` is what
    # users write without jaxops. It is the benchmark's rival, and in float64 it follows the transformations.
    op: Callable[..., Any]
    plain: Callable[..., Any]
    # From the sample, and its operands and cotangents in float64, to each result and then each gradient.
    # A gradient may come before its sum along a broadcast.
    oracle: Callable[..., Mapping[str, np.ndarray]]
    bound: Callable[[Expected], Bound] = rounded_once
    is_gradient: bool = False  # Then the oracle has no gradients of it, and takes no cotangents.

    checked: Callable[[np.dtype, SampleSizes], Iterable[Sample]]  # By `python -m jaxops check`.
    subjects: Mapping[str, Subject]
    compiled: Mapping[str, Sample] = dataclasses.field(
        default_factory=dict
    )  # Each form of its Pallas kernels.
    timed: Mapping[str, Benchmark] = dataclasses.field(default_factory=dict)

    # The multiply-adds of each product in the forward, from the operands' shapes.
    products: Callable[..., Sequence[int]] = lambda *shapes: ()
    backward_reads_operands: bool = True

    def function(self, sample: Sample) -> Callable[..., Any]:
        return functools.partial(self.op, **sample.options)

    def result_types(self, sample: Sample) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(jax.eval_shape(self.function(sample), *sample.types))

    def step(self, sample: Sample) -> Callable[..., list[Any]]:
        """From the operands and a cotangent for each result, to the results and every gradient."""
        function, count = self.function(sample), len(sample.operands)

        if self.is_gradient:
            return lambda *operands: jax.tree.leaves(function(*operands))
        return lambda *inputs: with_gradients(function, count, inputs)

    def flops(self, sample: Sample) -> int:
        """Of the forward and backward together."""
        return 6 * sum(self.products(*(operand.shape for operand in sample.operands)))

    def traffic(self, sample: Sample) -> int:
        """The bytes that a separate forward and backward can't avoid reading and writing."""
        operands, results = (
            sum(math.prod(each.shape) * each.dtype.itemsize for each in types)
            for types in (sample.types, self.result_types(sample))
        )
        return (2 + self.backward_reads_operands) * operands + 2 * results
