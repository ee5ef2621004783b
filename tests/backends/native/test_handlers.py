"""The handlers check their buffers themselves, and answer with an error instead of crashing."""

import re

import jax
import numpy as np
import pytest

from jaxops.backends.native import cpu
from jaxops.backends.native.call import call

X, W, OUT = np.ones((2, 3), "f4"), np.ones((3, 4), "f4"), np.ones((2, 4), "f4")
ATTRIBUTES = {
    "m": 2,
    "k": 3,
    "n": 4,
    "transpose_x": False,
    "transpose_w": False,
    "compute_dtype": "float32",
    "activation": "identity",
}

HEADS = dict.fromkeys(("query", "key", "value"), np.ones((1, 2, 3, 4), "f4"))
SCORES = dict.fromkeys(("scale", "cap", "fill", "keep_scale"), np.float32(1))
SCORES |= dict.fromkeys(("lower", "upper", "masking"), np.int32(0))


def invoke(target, operands, results, **attributes):
    types = {name: (like.shape, like.dtype) for name, like in results.items()}
    return jax.block_until_ready(call(f"jaxops_{target}", operands, types, **(ATTRIBUTES | attributes)))


def test_good_calls():
    assert (invoke("linear_forward", {"x": X, "w": W}, {"out": OUT})["out"] == 3).all()
    assert (invoke("linear_backward", {"dout": OUT, "w": W}, {"dx": X})["dx"] == 4).all()


@pytest.mark.parametrize(
    ("target", "operands", "results", "attributes", "message"),
    [
        ("linear_forward", {"x": X.T, "w": W}, {"out": OUT}, {}, "x must have shape [2, 3]; got [3, 2]"),
        ("linear_forward", {"x": X, "w": W}, {"out": X}, {}, "out must have shape [2, 4]; got [2, 3]"),
        (
            "linear_forward",
            {"x": X, "w": W, "bias": X[0]},
            {"out": OUT},
            {},
            "bias must have shape [4]; got [3]",
        ),
        ("linear_forward", {"x": X}, {"out": OUT}, {}, "buffer w is missing"),
        (
            "linear_forward",
            {"x": X.astype("i4"), "w": W},
            {"out": OUT},
            {},
            "x must be float16, bfloat16 or float32",
        ),
        ("linear_forward", {"x": X, "w": W}, {"out": OUT}, {"activation": "tanh"}, "gelu_tanh; got 'tanh'"),
        ("linear_forward", {"x": X, "w": W}, {"out": OUT}, {"compute_dtype": "int8"}, "got 'int8'"),
        ("linear_forward", {"x": X, "w": W}, {"out": OUT}, {"m": "2"}, "attribute m is missing or mistyped"),
        ("linear_backward", {"dout": OUT}, {"dbias": W[0]}, {"k": -1}, "k must not be negative; got -1"),
        ("linear_backward", {"dout": OUT, "x": X}, {"dx": X}, {}, "buffer w is missing"),
        (
            "linear_backward",
            {"dout": OUT, "w": W},
            {"dx": X},
            {"activation": "gelu"},
            "preactivation is missing",
        ),
        ("linear_backward", {"dout": OUT, "x": X, "w_sum": X}, {"dw": W}, {}, "w_sum must have shape [3, 4]"),
        ("linear_forward_epilogue", {"product": X}, {"out": OUT}, {}, "product must have shape [2, 4]"),
        ("gated_forward", {"gate": W[0], "up": X[0]}, {"out": W[0]}, {"size": 4}, "up must have shape [4]"),
        ("gated_backward", {"gate": W[0], "dout": W[0]}, {"dgate": W[0]}, {"size": 4}, "up is missing"),
        ("glu_forward", {"x": W}, {"out": X}, {"rows": 3, "cols": 2}, "x must have shape [3, 2, 2]"),
        ("arithmetic_backward", {"dout": W}, {"dx": X}, {"op": "add"}, "x must broadcast to [3, 4]"),
        ("arithmetic_backward", {"dout": W}, {"dy": W[0]}, {"op": "add"}, "at that rank; got [4]"),
        ("arithmetic_backward", {"dout": W}, {"dx": W}, {"op": "divide"}, "buffer y is missing"),
        ("arithmetic_backward", {"dout": W}, {"dx": W}, {"op": "power"}, "divide; got 'power'"),
        ("dropout", {"x": W}, {"out": W}, {}, "x must be [examples, rows, cols]; got [3, 4]"),
        (
            "dropout",
            {"x": W[None], "settings": np.ones((1, 5), "f4")},
            {"out": W[None]},
            {},
            "must be uint32",
        ),
        ("linear_backward_epilogue", {"dout": OUT}, {"dz": X}, {}, "dz must have shape [2, 4]"),
        (
            "attention_forward",
            {"query": X, "value": X},
            {"out": X},
            {},
            "query must have four axes; got [2, 3]",
        ),
        ("attention_forward", HEADS | {"value": np.ones((1, 2, 2, 4), "f4")}, {"out": X}, {}, "equal groups"),
        (
            "attention_forward",
            HEADS | {"mask": np.ones((1, 1, 2, 3), bool)},
            {"out": X},
            SCORES,
            "mask must broadcast",
        ),
        (
            "attention_forward",
            HEADS | {"mask": np.ones((1, 1, 2, 2), bool), "mask_examples": np.ones(1, "u4")},
            {"out": X},
            SCORES,
            "mask_examples must be under 1",
        ),
        ("attention_backward", HEADS, {"dquery": HEADS["query"]}, SCORES, "buffer out is missing"),
    ],
)
def test_bad_calls(target, operands, results, attributes, message):
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT: jaxops_{target}: .*{re.escape(message)}"
    ):
        invoke(target, operands, results, **attributes)


def test_names_must_match_the_buffers():
    forward = jax.ffi.ffi_call(
        cpu.target("jaxops_linear_forward"), jax.ShapeDtypeStruct(OUT.shape, OUT.dtype)
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="got 1 buffers for the names 'x,w'"):
        forward(X, operands="x,w", results="out", **ATTRIBUTES).block_until_ready()
