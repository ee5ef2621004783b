"""A sample of a spec, with its inputs and the bounds on its results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.ops.specs.bounds import Bound
from jaxops.ops.specs.float64 import f64
from jaxops.ops.specs.samples import Sample
from jaxops.ops.specs.spec import Expected, Spec


@dataclasses.dataclass(frozen=True)
class CheckCase:
    fn: Callable[..., Sequence[Any]]
    arguments: Sequence[np.ndarray]
    bounds: dict[str, Bound]  # For each of fn's results.


@np.errstate(all="ignore")
def case_of(spec: Spec, sample: Sample) -> CheckCase:
    shapes = [result.shape for result in spec.result_types(sample)]
    results = list(zip(shapes, sample.result_dtypes or [sample.operands[0].dtype] * len(shapes), strict=True))
    cotangents = [] if spec.is_gradient else [sample.cotangent(*result) for result in results]
    gradients = [] if spec.is_gradient else [(operand.shape, operand.dtype) for operand in sample.operands]
    arguments = [operand.values(seed) for seed, operand in enumerate([*sample.operands, *cotangents])]
    inputs = list(map(f64, arguments))
    bounds = {
        name: spec.bound(Expected(name, exact, shape, dtype, sample, inputs))
        for (name, exact), (shape, dtype) in zip(
            spec.oracle(sample, *inputs).items(), results + gradients, strict=True
        )
    }
    return CheckCase(spec.step(sample), arguments, bounds)
