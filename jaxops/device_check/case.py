"""A sample of a spec, with its inputs and the bounds on its results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.specs.bounds import Bound
from jaxops.specs.float64 import f64
from jaxops.specs.samples import Sample
from jaxops.specs.spec import Expected, Spec


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable[..., Sequence[Any]]
    arguments: Sequence[np.ndarray]
    bounds: dict[str, Bound]  # For each of fn's results.


@np.errstate(all="ignore")
def case_of(spec: Spec, sample: Sample) -> Case:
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
    return Case(spec.step(sample), arguments, bounds)
