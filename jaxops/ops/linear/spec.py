"""The specs of `linear` and `linear_grad`."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxops.backends.stage import Shape
from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jaxops.dispatch.sharding import varying_axes
from jaxops.ops.activations import ACTIVATIONS
from jaxops.ops.activations.oracle import activate
from jaxops.ops.activations.plain import PLAIN_ACTIVATIONS
from jaxops.ops.linear import LinearGrads, linear, linear_grad, oracle
from jaxops.ops.specs.bounds import Bound, product
from jaxops.ops.specs.samples import HUGE, ROWS, Operand, Sample, SampleSizes, placing, sample, turn_of
from jaxops.ops.specs.spec import Benchmark, Expected, Spec, Subject, rounded_once

# ReLU is left to linear_grad: a pre-activation that is nearly 0 may take either sign, and either slope.
_SMOOTH = ("gelu", "silu", "gelu_tanh", "sigmoid", "squared_relu")


def _layer(
    dtype: np.dtype, m: int, k: int, n: int, w_dtype: np.dtype | None = None, **options: Any
) -> Sample:
    x = Operand((k, m) if options.get("transpose_x") else (m, k), dtype)
    w = Operand((n, k) if options.get("transpose_w") else (k, n), w_dtype or dtype, k**-0.5)
    return sample(x, w, Operand((n,), dtype, 0.1), **options)


def _exact_layer(turn: int, shape: Shape, shapes: SampleSizes, dtype: np.dtype, **options: Any) -> Sample:
    k = shapes.ragged_depth if shape == shapes.ragged else shapes.depth
    options |= {"transpose_x": turn % 4 >= 2, "transpose_w": turn % 2 == 1}
    return _layer(dtype, shape[0], k, shape[1], **options, policy=f"c={dtype}", precision="highest")


def _oracle(sample: Sample, x: Any, w: Any, bias: Any, dout: Any) -> dict[str, np.ndarray]:
    options = {name: value for name, value in sample.options.items() if name not in ("policy", "precision")}
    results = oracle.linear(x, w, bias, dout, **options, compute=sample.operands[0].dtype)
    return dict(zip(("out", "dx", "dw", "dbias"), results, strict=True))


def product_bound(expected: Expected) -> Bound:
    """For a sample whose first operand has the compute dtype."""
    return product(expected.exact, expected.dtype, expected.sample.operands[0].dtype)


def _plain(
    x: Array,
    w: Array,
    bias: Array,
    activation: Any = None,
    policy: Any = None,
    axis_name: Any = None,
    out_sharding: Any = None,
) -> Array:
    part = jnp.matmul(x, w, out_sharding=out_sharding)
    return PLAIN_ACTIVATIONS[activation]((lax.psum(part, axis_name) if axis_name else part) + bias)


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    for index, shape in enumerate([shapes.tidy, shapes.ragged_rows, shapes.ragged]):
        options = {
            "w_dtype": FLOAT32 if index == 1 else dtype,
            "activation": _SMOOTH[(index + 3 * turn_of(dtype)) % 5],
        }
        layer = _exact_layer(index + turn_of(dtype), shape, shapes, dtype, **options)
        yield dataclasses.replace(layer, operands=(*layer.operands[:2], Operand(shape[1:], FLOAT32)))

    # Loss scaling relies on NaN, inf and overflow getting through, and no further.
    layer = _exact_layer(3 + turn_of(dtype), shapes.tidy, shapes, dtype)
    x, w, _ = layer.operands
    bias = Operand(shapes.tidy[1:], FLOAT32, edit=placing(2 * float(ml_dtypes.finfo(dtype).max), at=2))
    x = dataclasses.replace(x, edit=placing(np.nan, at=x.shape[1] + 1))
    yield Sample((x, w, bias), layer.options, cotangent=functools.partial(Operand, edit=placing(np.inf)))


def _subject(dtype: np.dtype, **options: Any) -> Subject:
    layer = sample(
        (8, 3, 16), Operand((16, 64), dtype, 0.25), Operand((64,), dtype), activation="silu", **options
    )
    return Subject(layer, "b.k,kn,n->b.n", ("linear_forward", "linear_backward"))


_gelu = functools.partial(_layer, activation="gelu")
LINEAR = Spec(
    name="linear",
    op=linear,
    plain=_plain,
    oracle=_oracle,
    bound=product_bound,
    checked=_checked,
    subjects={"linear": _subject(BFLOAT16), "linear with a policy": _subject(FLOAT32, policy="c=bf16")},
    compiled={
        **{
            f"linear {name}": _layer(BFLOAT16, 1024, 512, 1024, activation=name)
            for name in (None, "relu", "gelu_tanh")
        },
        "linear float16": _gelu(FLOAT16, 2048, 768, 3072),
        "linear any rows": _gelu(BFLOAT16, ROWS, 768, 3072),
        "linear one row": _gelu(BFLOAT16, 1, 64, 64),
        "linear transposed x": _gelu(BFLOAT16, 2048, 768, 1088, transpose_x=True),
        "linear transposed w": _gelu(BFLOAT16, ROWS, 768, 1088, transpose_w=True),
        "linear both transposed": _gelu(BFLOAT16, 2048, 768, 1088, transpose_x=True, transpose_w=True),
        "linear float32 weights and result": _gelu(
            FLOAT32, 1024, 1024, 2048, policy="c=bf16", out_dtype=FLOAT32
        ),
        "linear huge": _gelu(BFLOAT16, HUGE[0], 64, 4096),
        "linear float32": _gelu(FLOAT32, ROWS, 512, 1024),
        "linear float32 highest precision": _gelu(FLOAT32, 512, 512, 512, precision="highest"),
        "linear odd widths": _gelu(BFLOAT16, ROWS, 1001, 1003),
    },
    timed={
        "linear+gelu": Benchmark(
            sample=_gelu, rank=3, torch=lambda torch, x, w, b: torch.nn.functional.gelu(b.addmm(x, w))
        ),
        "linear": Benchmark(
            sample=_layer, rank=3, joins_stream=True, torch=lambda torch, x, w, b: b.addmm(x, w)
        ),
    },
    products=lambda x, w, bias: [math.prod(x) * bias[0]],
)


def _grad(dout: Array, x: Array, w: Array, *saved: Array, axis_name: Any = None, **options: Any) -> Any:
    """dx alone, or given the pre-activation and two accumulators, every gradient."""
    if saved:
        return tuple(
            linear_grad(
                dout, x, w, preactivation=saved[0], accumulate=LinearGrads(None, *saved[1:]), **options
            )
        )
    dx = linear_grad(dout, x, w, wrt="x").x
    # Without check_vma nothing varies, so linear_grad can't know that dx needs a sum.
    return lax.psum(dx, axis_name) if axis_name and not varying_axes(dout) else dx


def _plain_grad(dout: Array, x: Array, w: Array, axis_name: Any = None, out_sharding: Any = None) -> Array:
    part = jnp.matmul(dout, w.T, out_sharding=out_sharding)
    return lax.psum(part, axis_name) if axis_name else part


def _grad_oracle(sample: Sample, dout: Any, x: Any, w: Any, *saved: Any) -> dict[str, np.ndarray]:
    if not saved:
        return {"dx": _oracle(sample, x, w, None, dout)["dx"]}
    z, w_sum, bias_sum = saved
    dz = dout * activate(sample.options["activation"], z)[1]
    exact = _oracle(
        dataclasses.replace(sample, options={**sample.options, "activation": None}), x, w, None, dz
    )
    return {"dx": exact["dx"], "dw": exact["dw"] + w_sum, "dbias": np.vstack([dz, bias_sum])}


def _checked_grads(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    for index, shape in enumerate([shapes[turn_of(dtype)], shapes[turn_of(dtype) + 1], (0, shapes.tidy[1])]):
        turn = 2 * turn_of(dtype) + index
        layer = _exact_layer(
            turn, shape, shapes, dtype, activation=list(ACTIVATIONS)[turn % len(ACTIVATIONS)]
        )
        (x, w, _), out = layer.operands, Operand(shape, dtype)
        operands = out, x, w, out, Operand(w.shape, FLOAT32), Operand(shape[1:], dtype)
        yield Sample(operands, layer.options, result_dtypes=(dtype, FLOAT32, dtype))


LINEAR_GRAD = Spec(
    name="linear_grad",
    op=_grad,
    plain=_plain_grad,
    oracle=_grad_oracle,
    bound=lambda expected: (rounded_once if expected.name == "dbias" else product_bound)(expected),
    is_gradient=True,
    checked=_checked_grads,
    subjects={
        "linear_grad": Subject(
            sample((8, 3, 64), (8, 3, 16), Operand((16, 64), scale=0.25)),
            "b.n,b.k,kn->b.k",
            ("linear_backward",),
        )
    },
)
SPECS = (LINEAR, LINEAR_GRAD)
