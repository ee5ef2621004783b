"""The specs of `gated`, `glu` and `gated_mlp`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.activations.oracle import root_slack
from jaxops.ops.activations.plain import PLAIN_ACTIVATIONS
from jaxops.ops.gated import gated, gated_mlp, glu, oracle
from jaxops.ops.linear.spec import product_bound
from jaxops.ops.specs.bounds import Bound, elementwise
from jaxops.ops.specs.samples import (
    HUGE,
    MATRIX,
    ROWS,
    Operand,
    Sample,
    SampleSizes,
    Shape,
    sample,
    special,
    turn_of,
)
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject

_SMALL = (8, 6, 64)


def _pair(shape: Shape, dtype: np.dtype = BFLOAT16, activation: str = "silu") -> Sample:
    return sample(*[Operand(shape, dtype)] * 2, activation=activation)


def _bound(expected: Expected) -> Bound:
    gate, up, dout = expected.inputs
    slack = root_slack(expected.sample.options["activation"], gate) * np.abs(dout * up)
    return elementwise(expected.exact, expected.dtype, slack if expected.name == "dgate" else 0)


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    choices = [shapes.tidy, shapes.ragged_rows, shapes.ragged, (math.prod(shapes.ragged),)]
    for turn, activation in enumerate(ACTIVATIONS, turn_of(dtype)):
        yield sample(
            special(choices[turn % 4], dtype), Operand(choices[turn % 4], dtype), activation=activation
        )


def _timed(activation: str) -> Benchmark:
    return Benchmark(
        sample=lambda dtype, *shape: _pair(shape, dtype, activation=activation),
        is_recomputed=True,
        torch=lambda torch, gate, up: getattr(torch.nn.functional, activation)(gate) * up,
    )


GATED = Spec(
    name="gated",
    op=gated,
    plain=lambda gate, up, activation: PLAIN_ACTIVATIONS[activation](gate) * up,
    oracle=lambda sample, *inputs: dict(
        zip(("out", "dgate", "dup"), oracle.gated(*inputs, **sample.options), strict=True)
    ),
    bound=_bound,
    checked=_checked,
    subjects={"gated": Subject(_pair(_SMALL), "b.c,b.c->b.c", ("gated_forward", "gated_backward"))},
    compiled={
        **{f"gated {name}": _pair(MATRIX, activation=name) for name in ACTIVATIONS},
        "gated float32": _pair(MATRIX, FLOAT32, activation="gelu"),
        "gated float16": _pair(MATRIX, FLOAT16, activation="gelu"),
        "gated odd width": _pair((ROWS, 1001)),
        "gated 1-D": _pair((3000001,)),
        "gated one element": _pair((1,)),
        "gated huge": _pair(HUGE),
    },
    timed={"swiglu": _timed("silu"), "geglu": _timed("gelu")},
)


def _glu_oracle(sample: Sample, x: np.ndarray, dout: np.ndarray) -> dict[str, np.ndarray]:
    axis = sample.options["axis"]
    up, gate = np.split(x, 2, axis)
    out, dgate, dup = oracle.gated(gate, up, dout, "sigmoid")
    return {"out": out, "dx": np.concatenate([dup, dgate], axis)}


def _checked_glus(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    rows, cols = shapes[turn_of(dtype)]
    yield sample(special((2 * rows, cols), dtype, at=rows * cols), axis=0)  # They go in the gate.
    rows, cols = shapes[turn_of(dtype) + 1]
    yield sample(special((rows, 2 * cols), dtype, at=cols), axis=1)


GLU = Spec(
    name="glu",
    op=glu,
    plain=jax.nn.glu,
    oracle=_glu_oracle,
    checked=_checked_glus,
    subjects={"glu": Subject(sample(_SMALL, axis=1), "b.c->b.c", ("glu_forward", "glu_backward"))},
    compiled={
        "glu": sample(MATRIX, activation="gelu"),
        "glu float32 wide": sample(Operand((ROWS, 28672), FLOAT32)),
        "glu odd width": sample((ROWS, 202)),
        "glu first axis": sample((2 * ROWS, 520), axis=0),
    },
    timed={
        "glu": Benchmark(
            sample=lambda dtype, rows, cols: sample(Operand((rows, cols + cols % 2), dtype)),
            torch=lambda torch, x: torch.nn.functional.glu(x),
        )
    },
)


def _mlp(dtype: np.dtype, m: int, k: int, h: int, **options: Any) -> Sample:
    w_in, w_down = Operand((k, h), dtype, k**-0.5), Operand((h, k), dtype, h**-0.5)
    return sample(Operand((m, k), dtype), w_in, w_in, w_down, **options)


def _plain_mlp(
    x: Array, w_gate: Array, w_up: Array, w_down: Array, axis_name: Any = None, out_sharding: Any = None
) -> Array:
    out = jnp.matmul(jax.nn.silu(x @ w_gate) * (x @ w_up), w_down, out_sharding=out_sharding)
    return lax.psum(out, axis_name) if axis_name else out


def _mlp_oracle(sample: Sample, *inputs: Any) -> dict[str, np.ndarray]:
    results = functools.partial(oracle.gated_mlp, activation="silu", compute=sample.operands[0].dtype)(
        *inputs
    )
    return dict(zip(("out", "dx", "dw_gate", "dw_up", "dw_down"), results, strict=True))


def _checked_mlps(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    m, h = shapes[turn_of(dtype)]
    yield _mlp(dtype, m, shapes.depth, h, precision="highest")


GATED_MLP = Spec(
    name="gated_mlp",
    op=gated_mlp,
    plain=_plain_mlp,
    oracle=_mlp_oracle,
    bound=product_bound,
    checked=_checked_mlps,
    subjects={
        "gated_mlp": Subject(
            sample((8, 3, 16), *(Operand(shape, scale=0.25) for shape in [(16, 64), (16, 64), (64, 16)])),
            "b..,.h,.h,h.->b..",
            ("linear_forward",) * 3 + ("gated_forward",) * 2 + ("gated_backward",) + ("linear_backward",) * 4,
        )
    },
    timed={
        "gated_mlp": Benchmark(
            sample=_mlp,
            is_tuned=False,
            rank=3,
            torch=lambda torch, x, gate, up, down: (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down,
        )
    },
    products=lambda x, *weights: [math.prod(x[:-1]) * math.prod(w) for w in weights],
)
SPECS = (GATED_MLP, GATED, GLU)
