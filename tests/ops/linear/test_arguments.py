"""Bad arguments raise while tracing, with the value received."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import LinearGrads
from tests.support import custom_calls

X, W, DOUT = np.ones((2, 3), "f4"), np.ones((3, 4), "f4"), np.ones((2, 4), "f4")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": W.T}, ValueError, "[..., K] and w [K, N]; got x (2, 3) and w (4, 3)"),
        ({"transpose_x": True}, ValueError, "[K, ...] and w [K, N]; got x (2, 3) and w (3, 4)"),
        ({"transpose_w": True}, ValueError, "w [N, K]; got x (2, 3) and w (3, 4)"),
        ({"w": W[None]}, ValueError, "w (1, 3, 4)"),
        ({"x": 1.0}, ValueError, "got x ()"),
        ({"bias": np.ones(3)}, ValueError, "bias must have shape (4,), to match w (3, 4); got (3,)"),
        ({"x": X.astype(np.int32)}, TypeError, "x must be float16, bfloat16, float32 or float64; got int32"),
        ({"w": W.astype(np.complex64)}, TypeError, "got complex64"),
        ({"w": W.astype(jnp.float8_e4m3fn)}, TypeError, "got float8_e4m3fn"),
        ({"x": [[1.0, 2.0, 3.0]]}, TypeError, "x must be an array; got list"),
        ({"activation": "tanh"}, ValueError, "'gelu', 'gelu_tanh'; got 'tanh'"),
        ({"activation": jax.nn.relu}, ValueError, "must be one of 'relu'"),
        (
            {"implementation": "cuda"},
            ValueError,
            "'xla', 'ffi', 'pallas_gpu', 'pallas_tpu', 'cudnn'; got 'cuda'",
        ),
        (
            {"out_dtype": jnp.int8},
            TypeError,
            "out_dtype must be float16, bfloat16, float32 or float64; got int8",
        ),
        ({"out_dtype": "real"}, TypeError, "got 'real'"),
        ({"transpose_w": "false"}, TypeError, "transpose_w must be True or False"),
        ({"precision": "exact"}, ValueError, "got 'exact'"),
        ({"policy": "c=int8"}, ValueError, "got 'int8'"),
        ({"policy": 16}, TypeError, "got 16"),
        ({"out_sharding": jax.P("data")}, ValueError, "needs a mesh with Explicit axes"),
    ],
)
def test_linear(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: jaxops.linear(**({"x": X, "w": W} | change)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"dout": X},
            ValueError,
            "dout must have shape (2, 4), like the output for x (2, 3) and w (3, 4); got (2, 3)",
        ),
        ({"activation": "gelu"}, ValueError, "activation='gelu' needs preactivation"),
        ({"activation": "gelu", "preactivation": X}, ValueError, "preactivation must have shape (2, 4)"),
        ({"wrt": ("x", "b")}, ValueError, "'x', 'w', 'bias'; got 'b'"),
        ({"wrt": 1}, TypeError, "got 1"),
        ({"accumulate": (None, W, None)}, TypeError, "must be a LinearGrads; got tuple"),
        (
            {"accumulate": LinearGrads(w=W.T)},
            ValueError,
            "accumulate.w must have shape (3, 4), like w; got (4, 3)",
        ),
        ({"accumulate": LinearGrads(w=W.astype("i4"))}, TypeError, "got int32"),
        ({"accumulate": LinearGrads(bias=W[0]), "bias_dtype": "float16"}, TypeError, "float16; got float32"),
    ],
)
def test_linear_grad(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: jaxops.linear_grad(**({"dout": DOUT, "x": X, "w": W} | change)))


def test_names_ignore_case_and_spaces():
    assert jaxops.linear(X, -W, activation=" ReLU", implementation="FFI ", precision="Highest").sum() == 0


@pytest.mark.parametrize("precision", ["highest", lax.Precision.HIGHEST, ("highest", "float32"), None])
def test_precision_reaches_the_products_of_both_directions(precision):
    def loss(x, w):
        with jax.default_matmul_precision("default" if precision else "highest"):
            return jaxops.linear(x, w, precision=precision, implementation="xla").sum()

    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(X, W).as_text()
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("stablehlo.dot_general") == 3


def test_a_dot_algorithm_that_the_kernels_lack_goes_to_xla():
    def with_algorithm(algorithm):
        return lambda x, w: jaxops.linear(x, w, precision=algorithm)

    assert custom_calls(with_algorithm("F32_F32_F32"), X, W) == ["linear_forward"]
    (row,) = jaxops.explain(with_algorithm("BF16_BF16_F32"))(X, W).kernels
    assert row.implementation == "xla"
    assert "BF16_BF16_F32" in row.why
