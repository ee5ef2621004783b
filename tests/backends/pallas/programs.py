"""Programs that between them use every accelerator kernel, in each of its forms."""

import functools

import jax
import numpy as np

import jaxops
from tests.oracles import ACTIVATIONS, BF16, F16, F32
from tests.support import with_gradients

ROWS = 4099  # Not a multiple of any tile.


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


MATRIX, HUGE = (ROWS, 4096), (2**19 + 128, 4096)
PROGRAMS = {
    **{f"gated {name}": step(jaxops.gated, MATRIX, MATRIX, activation=name) for name in ACTIVATIONS},
    "gated float32": step(jaxops.geglu, (MATRIX, F32), (MATRIX, F32)),
    "gated float16": step(jaxops.geglu, (MATRIX, F16), (MATRIX, F16)),
    "gated odd width": step(jaxops.swiglu, (ROWS, 1001), (ROWS, 1001)),
    "gated 1-D": step(jaxops.swiglu, (3000001,), (3000001,)),
    "gated one element": step(jaxops.swiglu, (1,), (1,)),
    "gated huge": step(jaxops.swiglu, HUGE, HUGE),
    "glu": step(jaxops.glu, MATRIX, activation="gelu"),
    "glu float32 wide": step(jaxops.glu, ((ROWS, 28672), F32)),
    "glu odd width": step(jaxops.glu, (ROWS, 202)),
    "glu first axis": step(jaxops.glu, (2 * ROWS, 520), axis=0),
    "add row": step(jaxops.add, MATRIX, ((4096,), F32)),
    "multiply row": step(jaxops.multiply, MATRIX, ((4096,), F32)),
    "multiply whole": step(jaxops.multiply, MATRIX, (MATRIX, F32)),
    "multiply scalar": step(jaxops.multiply, (3000001,), ((), F32)),
    "multiply outer": step(jaxops.multiply, (ROWS, 1), (1, 1000)),
    "multiply per example": step(jaxops.multiply, (8, 1000, 768), (8, 1, 768)),
    "multiply channels": step(jaxops.multiply, (8, 64, 56, 56), (64, 1, 1)),
    "divide column": step(jaxops.divide, (MATRIX, F32), ((ROWS, 1), F32)),
    "divide row": step(jaxops.divide, (MATRIX, F32), ((4096,), F32)),
    "dropout": step(dropout, MATRIX),
    "dropout 1-D": step(dropout, ((3000001,), F32)),
    "dropout shared rows": step(dropout, (8, 1000, 768), broadcast_dims=(1,)),
    "dropout shared columns": step(dropout, MATRIX, broadcast_dims=(1,)),
    "dropout huge": step(dropout, HUGE),
    **{f"linear {name}": layer(1024, 512, 1024, activation=name) for name in (None, "relu", "gelu_tanh")},
    "linear float16": layer(2048, 768, 3072, F16),
    "linear any rows": layer(ROWS, 768, 3072),
    "linear one row": layer(1, 64, 64),
    "linear transposed x": layer(2048, 768, 1088, transpose_x=True),
    "linear transposed w": layer(ROWS, 768, 1088, transpose_w=True),
    "linear both transposed": layer(2048, 768, 1088, transpose_x=True, transpose_w=True),
    "linear float32 weights and result": layer(1024, 1024, 2048, F32, policy="c=bf16", out_dtype=F32),
    "linear huge": layer(HUGE[0], 64, 4096),
    "float32": layer(ROWS, 512, 1024, F32),
    "float32 highest precision": layer(512, 512, 512, F32, precision="highest"),
    "linear odd widths": layer(ROWS, 1001, 1003),
}
