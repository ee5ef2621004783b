"""The specs' programs, which use every form of every Pallas kernel, and helpers to make others."""

import functools

import jax
import numpy as np

import jaxops
from jaxops.ops.registry import SPECS
from tests.constants import BF16
from tests.support import with_gradients


def step(op, *operands, **options):
    """The op with its gradients, and their arguments. An operand is a shape in bfloat16, or with a dtype."""
    op = functools.partial(op, **options)
    specs = [
        jax.ShapeDtypeStruct(*operand)
        if isinstance(operand[-1], np.dtype)
        else jax.ShapeDtypeStruct(operand, BF16)
        for operand in operands
    ]
    return functools.partial(with_gradients, op), (*specs, jax.eval_shape(op, *specs))


def dropout(x, **options):
    return jaxops.dropout(x, 0.1, key=jax.random.key(0), **options)


def layer(m, k, n, dtype=BF16, transpose_x=False, transpose_w=False, **options):
    x, w = (k, m) if transpose_x else (m, k), (n, k) if transpose_w else (k, n)
    options = {"activation": "gelu", "transpose_x": transpose_x, "transpose_w": transpose_w} | options
    return step(jaxops.linear, (x, dtype), (w, dtype), ((n,), dtype), **options)


def program(spec, sample):
    return spec.step(sample), (*sample.types, *spec.result_types(sample))


PROGRAMS = {name: program(spec, sample) for spec in SPECS.values() for name, sample in spec.compiled.items()}
