"""The spec of `conv_general_dilated`."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.base.dtypes import BFLOAT16, FLOAT32
from jaxops.ops.activations.plain import PLAIN_ACTIVATIONS
from jaxops.ops.conv import conv_general_dilated, oracle
from jaxops.ops.linear.spec import product_bound
from jaxops.ops.specs.samples import Operand, Sample, SampleSizes, sample, turn_of
from jaxops.ops.specs.spec import Spec, Subject

_CHANNELS_LAST = "NHWC", "HWIO", "NHWC"
_SAME = {"window_strides": (1, 1), "padding": ((1, 1), (1, 1))}


def _op(x: Array, w: Array, bias: Array, **options: Any) -> Array:
    return conv_general_dilated(x, w, dimension_numbers=_CHANNELS_LAST, bias=bias, **options)


def _plain(
    x: Array, w: Array, bias: Array, activation: Any = None, policy: Any = None, **options: Any
) -> Array:
    """A matmul of patches, which unlike JAX's own can be sharded in every way."""
    padded, (height, width) = (
        lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (1, 1, 0), (1, 1, 0), (0, 0, 0)]),
        x.shape[1:3],
    )
    rows = [[padded[:, i : i + height, j : j + width] for j in range(w.shape[1])] for i in range(len(w))]
    z = jnp.einsum("ijbhwc,ijcn->bhwn", jnp.stack([jnp.stack(row) for row in rows]), w)
    return PLAIN_ACTIVATIONS[activation](z + bias)


def _oracle(sample: Sample, *arrays: Any) -> dict[str, np.ndarray]:
    options = {name: value for name, value in sample.options.items() if name not in ("policy", "precision")}
    results = oracle.convolution(*arrays, **options, compute=sample.operands[0].dtype)  # type: ignore[misc]
    return dict(zip(("out", "dx", "dw", "dbias"), results, strict=True))


def _checked(dtype: np.dtype, shapes: SampleSizes) -> Iterator[Sample]:
    forms: list[tuple[int, dict[str, Any]]] = [
        (24, _SAME | {"activation": "silu"}),
        (24, {"window_strides": (2, 1), "padding": ((0, 2), (1, -1)), "rhs_dilation": (1, 2)}),
        (1, _SAME | {"lhs_dilation": (2, 2), "feature_group_count": 24}),
    ]
    for inputs, options in (forms[(turn_of(dtype) + turn) % 3] for turn in range(2)):
        operands = (
            Operand((3, 9, 10, 24), dtype),
            Operand((3, 3, inputs, 24), FLOAT32, 0.1),
            Operand((24,), FLOAT32),
        )
        yield sample(*operands, **options, policy=f"c={dtype}", precision="highest")


def _subject(dtype: np.dtype, **options: Any) -> Subject:
    operands = (8, 3, 4, 6), Operand((2, 3, 6, 16), dtype, 0.15), Operand((16,), dtype)
    calls = "conv_forward", "linear_backward_epilogue", "conv_backward"
    return Subject(
        sample(*operands, **_SAME | {"padding": ((1, 0), (1, 1))}, activation="silu", **options),
        "b...,...n,n->b..n",
        calls,
    )


CONVOLUTION = Spec(
    name="conv_general_dilated",
    op=_op,
    plain=_plain,
    oracle=_oracle,
    bound=product_bound,
    checked=_checked,
    subjects={
        "convolution": _subject(BFLOAT16),
        "convolution with a policy": _subject(FLOAT32, policy="c=bf16"),
    },
)
SPECS = (CONVOLUTION,)
