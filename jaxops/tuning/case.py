"""An op's benchmark, from its spec, at one size and dtype."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.backends.stage import Shape
from jaxops.ops.specs.samples import Sample
from jaxops.ops.specs.spec import Benchmark, Spec

# Larger arrays repeat this many random values. It is prime, so that their rows still differ.
_MOST_DRAWS = 1048583
_LEAST_MAGNITUDE = 1e-6  # No dtype rounds this to 0.


@dataclasses.dataclass(frozen=True)
class Case:
    """One function, written three ways. Each is timed forward plus backward, for all its arguments."""

    group: str
    shape: Shape
    dtype: str
    spec: Spec
    benchmark: Benchmark
    sample: Sample
    ours: Callable[..., Any]
    plain: Callable[..., Any]

    @classmethod
    def of(cls, spec: Spec, group: str, dtype: str, shape: Shape) -> "Case":
        benchmark = spec.timed[group]
        sample = benchmark.sample(np.dtype(dtype), *shape)
        plain = functools.partial(benchmark.keyed or spec.plain, **sample.options)
        return cls(group, shape, dtype, spec, benchmark, sample, spec.function(sample), plain)

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def products(self) -> int:
        return len(self.spec.products(*(operand.shape for operand in self.sample.operands)))

    @property
    def flops(self) -> int:
        return round(self.spec.flops(self.sample) * self.benchmark.share)

    @property
    def traffic(self) -> int:
        return self.spec.traffic(self.sample)

    def inputs(self) -> list[jax.Array]:
        """The operands, then a cotangent for each result."""
        rng = np.random.default_rng(0)
        cotangents = [
            self.sample.cotangent(each.shape, each.dtype) for each in self.spec.result_types(self.sample)
        ]
        least = max(_LEAST_MAGNITUDE, *(operand.least for operand in self.sample.operands))
        inputs = []
        for operand in (*self.sample.operands, *cotangents):
            values = (
                rng.standard_normal(min(math.prod(operand.shape), _MOST_DRAWS), np.float32) * operand.scale
            )
            values += np.copysign(least, values)
            inputs.append(jax.device_put(np.resize(values.astype(operand.dtype), operand.shape)))
        return inputs

    def keywords(self) -> dict[str, jax.Array]:
        return {"key": jax.random.key(0)} if self.benchmark.keyed else {}
