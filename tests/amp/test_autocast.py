"""Which dtype autocast gives each op, and the numbers that follow."""

import re
import types

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import autocast
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.support import (
    assert_normwise,
    assert_rounded_once,
    assert_tracks_float32,
    normal,
    product_dtypes,
    rounding,
    with_gradients,
)

X, W = normal(0, (6, 8), F32), normal(1, (8, 8), F32, 0.3)


def dtypes_of(op, fn, *arguments):
    """The dtypes in which `explain` counts calls of an op."""
    rows = [row for row in jaxops.explain(fn)(*arguments).rows if row.op == op]
    return [
        name for row in rows for name in ("float16", "bfloat16", "float32") for _ in range(getattr(row, name))
    ]


@pytest.mark.parametrize("half", [BF16, F16], ids=str)
def test_a_product_rounds_its_operands_and_its_result_but_not_float32_gradients(half):
    dout = normal(2, (6, 8), half).astype(F32)
    out, dx, dw = with_gradients(autocast(jnp.matmul, f"c={half}"), X, W, dout)
    x, w = rounded(X, half), rounded(W, half)
    assert out.dtype == dx.dtype == dw.dtype == F32
    assert_rounded_once(out.astype(half), x @ w)
    np.testing.assert_array_equal(out, out.astype(half).astype(F32))
    assert_normwise(dx, f64(dout) @ w.T)
    assert_normwise(dw, x.T @ f64(dout))


@pytest.mark.filterwarnings("ignore:autocast runs none")
@pytest.mark.parametrize(
    "spec", ["ij,kj->ik", "ji,kj->ki", "bqhd,bkhd->bhqk", "abc,dca->db", "i,i->", "ab,cd->cadb"]
)
def test_any_contraction(spec):
    sizes = dict(zip("abcdhijkq", [5, 7, 33, 17, 3, 40, 21, 35, 9], strict=True))
    a, b, dout = (
        normal(i, [sizes[axis] for axis in axes], BF16).astype(F32)
        for i, axes in enumerate(re.split(",|->", spec))
    )
    results = jax.jit(
        lambda *inputs: with_gradients(autocast(lambda a, b: jnp.einsum(spec, a, b), "c=bf16"), *inputs)
    )(a, b, dout)
    left, right, out = re.split(",|->", spec)
    assert_normwise(results[0], np.einsum(spec, f64(a), f64(b)), BF16)
    assert_normwise(results[1], np.einsum(f"{out},{right}->{left}", f64(dout), f64(b)))
    assert_normwise(results[2], np.einsum(f"{left},{out}->{right}", f64(a), f64(dout)))


def test_a_convolutions_weight_gradient_is_not_rounded():
    x, w = jnp.array([[[256.0, 1], [0, 0]]]), jnp.ones((1, 2, 1))
    step = jax.grad(autocast(lambda w: lax.conv(x, w, (1,), "SAME").sum(), "c=bf16"))
    assert step(w)[0, 0].item() == 257
    assert set(product_dtypes(step, w, platform="tpu")) == {"bf16"}


@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
def test_sums_in_the_gradients_of_float32_parameters(level):
    def loss(params):
        h = params["table"][jnp.zeros(4097, int)] @ jnp.eye(2)
        return ((h + params["bias"]) * params["gain"]).sum()

    params = {"table": jnp.ones((3, 2)), "bias": jnp.zeros(2), "gain": jnp.ones(())}
    gradients = jax.jit(jax.grad(autocast(loss, "c=bf16", level=level)))(params)
    assert (gradients["table"][0, 0], gradients["bias"][0], gradients["gain"]) == (4097, 4097, 8194)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_half_activation_that_is_broadcast_has_its_gradient_summed_in_float32(level):
    column, first = jnp.array([256, *[1] * 30, 2], F32)[:, None], jnp.array([[1.0, 0]])
    loss = autocast(lambda w: ((w @ w.T) * (column * first @ first.T)).sum(), "c=bf16", level=level)
    assert jax.grad(loss)(first)[0, 0].item() == 2 * 288


def paddles_model(x, kernel, kernel_bias, w, bias):
    h = lax.conv(x, kernel, (1, 1), "VALID") + kernel_bias[:, None, None]
    return jax.nn.softmax(jax.nn.relu(h.astype(F32)).reshape(1, 96) @ w + bias).mean()


@pytest.mark.parametrize(
    ("options", "halves"),
    [
        # conv, bias adds, relu, matmul, softmax. docs/from-paddle.md says where Paddle differs.
        ({"level": "OD"}, [1, 0, 0, 1, 0]),
        ({"level": "O1"}, [1, 0, 0, 1, 0]),
        ({"level": "O2"}, [1, 2, 1, 1, 1]),
        ({"level": "O2", "promote": False}, [1, 2, 1, 1, 1]),
    ],
    ids=str,
)
def test_paddles_promotion_table(options, halves):
    inputs = [
        normal(i, shape, F32, 0.3)
        for i, shape in enumerate([(1, 1, 6, 6), (6, 1, 3, 3), (6,), (96, 4), (4,)])
    ]
    model = autocast(paddles_model, "c=f16", **options)
    counts = {row.op: row.float16 for row in jaxops.explain(model)(*inputs).rows}
    counts["max"] -= counts["reduce_max"]  # Softmax has a max of its own.
    assert [counts[op] for op in ("conv_forward", "add", "max", "dot_general", "exp")] == halves
    assert counts["reduce_sum"] == 0
    assert model(*inputs) == pytest.approx(0.25, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "same", "mixed", "wide"),
    [
        ({"level": "OD"}, "float32", "float32", "float32"),
        ({"level": "O1"}, "float32", "float32", "float32"),
        ({"level": "O1", "low": ["exp"]}, "float16", "float32", "float32"),
        ({"level": "O1", "promote": False}, "float16", "float16", "float32"),
        ({"level": "o2 "}, "float16", "float32", "float32"),
        ({"level": "O2", "promote": False}, "float16", "float16", "float16"),
    ],
    ids=str,
)
def test_promotion(options, same, mixed, wide):
    def fn(x):
        half, full = x @ W, jnp.arange(8.0)
        return jnp.tanh(half), half - full, jnp.sin(full)

    fn = autocast(fn, "c=f16", **options)
    assert [dtypes_of(op, fn, X) for op in ("tanh", "sub", "sin")] == [[same], [mixed], [wide]]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda y: (y * 0) / (abs(y * 0) + 1e-8), [0, 0]),
        (lambda y: jax.nn.softmax(y - 1e9), [0.5, 0.5]),
        (lambda y: jax.nn.softmax(jnp.where(y < 0, y, -1e9)), [0.5, 0.5]),
        (lambda y: y * lax.rsqrt(jnp.mean(y * y) + 1e-6), [1, 1]),
        (lambda y: y / jnp.sqrt(jnp.mean(y**2)), [1, 1]),
        (lambda y: y / jnp.sqrt(jnp.mean(jnp.square(y))), [1, 1]),
        (lambda y: y * jnp.full(2, 1000000), [3e8, 3e8]),
    ],
)
def test_float16_stays_finite_and_right(fn, expected):
    result = autocast(lambda x: fn(x @ jnp.eye(2)), "c=f16")(jnp.full(2, 300.0))
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("options", [{"level": "O2"}, {"low": ["exp"]}], ids=str)
def test_where_steps_follow_their_inputs_constants_that_fit_do_not_promote(options):
    fn = autocast(lambda x: jnp.tanh(jnp.where(x > 0, 0.5 * (x @ W) + 1, 0)), "c=bf16", **options)
    assert dtypes_of("tanh", fn, X) == ["bfloat16"]


def test_a_mean_at_o2_does_not_overflow():
    assert autocast(jnp.mean, "c=f16", level="O2")(jnp.full(1000, 300.0)) == 300


def test_custom_lists():
    def fn(x):
        return jnp.exp(x @ W), jnp.tanh(x @ W), jnp.sin(x)

    custom = autocast(fn, "c=bf16", low=["exp", " Sin"], full="tanh")
    assert [dtypes_of(op, custom, X) for op in ("exp", "tanh", "sin")] == [
        ["bfloat16"],
        ["float32"],
        ["bfloat16"],
    ]
    assert set(product_dtypes(autocast(fn, "c=bf16", full=["matmul"]), X)) == {"f32"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"low": ["exq"]}, ValueError, "got 'exq'"),
        (
            {"low": ["matmul", "exp"], "full": ["dot_general"]},
            ValueError,
            "both low and full; got ['dot_general']",
        ),
        ({"full": None}, TypeError, "got None"),
        ({"level": "O3"}, ValueError, "'OD', 'O1', 'O2'; got 'O3'"),
        ({"policy": "c=int8"}, ValueError, "got 'int8'"),
        ({"fn": 3}, TypeError, "fn must be a function; got 3"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        autocast(**({"fn": jnp.sin, "policy": "c=bf16"} | options))


def test_outputs_keep_their_dtypes_and_other_arguments_stay_static():
    def fn(x, repeats, *, mode):
        for _ in range(repeats):
            x = x @ W
        return {"wide": x, "half": x.astype(F16), "best": x.argmax(), "mode": mode.upper(), "none": None}

    result = autocast(fn, "c=bf16")(X, 2, mode="a")
    assert [result[key].dtype for key in ("wide", "half", "best")] == [F32, F16, np.int32]
    assert (result["mode"], result["none"]) == ("A", None)


def test_a_model_in_one_half_dtype_runs_in_the_other():
    def fn(x, w):
        h = (x @ w).at[jnp.array([0, 0])].add(1)
        return jnp.matmul(h + x, w, preferred_element_type=F32), h

    inputs = X.astype(BF16), W.astype(BF16)
    assert set(product_dtypes(autocast(fn, "c=f16"), *inputs)) == {"f16"}
    for got, wanted in zip(
        autocast(fn, "c=f16")(*inputs), fn(*(array.astype(F32) for array in inputs)), strict=True
    ):
        assert_normwise(got, f64(wanted), BF16)


@pytest.mark.parametrize("options", [{}, {"level": "O2", "promote": False}], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        lambda a: jnp.linalg.solve(a, a[0]),
        lambda a: jnp.linalg.lstsq(a, a[0])[0],
        jnp.linalg.pinv,
        jax.scipy.linalg.expm,
        lambda a: jax.random.normal(jax.random.key(0), a.shape),
        lambda a: jnp.arange(300) @ jnp.arange(300),
        lambda a: jax.pure_callback(lambda a: np.float32(a.dtype.itemsize), jax.ShapeDtypeStruct((), F32), a),
        lambda a: lax.bitcast_convert_type(a, np.uint32),
        lambda a: jnp.fft.fft(a) @ jnp.fft.fft(a),
    ],
)
def test_solvers_keys_integers_and_callbacks_are_left_alone(fn, options):
    np.testing.assert_array_equal(autocast(fn, "c=bf16", **options)(W), fn(W))


def test_full_precision_opts_a_region_out_forward_and_backward():
    @jaxops.full_precision()
    def exact(x):
        return jax.jit(jnp.matmul)(x, W) @ W

    np.testing.assert_array_equal(autocast(exact, "c=bf16")(X), exact(X))
    for step in (
        jax.grad(autocast(lambda x: exact(x).sum(), "c=bf16")),
        autocast(jax.grad(lambda x: exact(x).sum()), "c=bf16"),
    ):
        assert set(product_dtypes(step, X)) == {"f32"}
    assert set(product_dtypes(autocast(lambda x: exact(x @ W), "c=bf16"), X)) == {"bf16", "f32"}


def test_our_op_gives_float32_to_anything_but_a_product():
    def model(x, w):
        return 1 - jaxops.linear(x, w, activation="sigmoid")

    result = autocast(model, "c=bf16")(jnp.full((1, 2), 4.0), jnp.ones((2, 1)))
    assert result.item() == pytest.approx(1 / (1 + np.exp(8)), rel=3e-4)


def test_our_ops_follow_it():
    def model(w, x):
        h = jaxops.linear(x, w, w[0], activation="gelu")
        h = jaxops.multiply(jaxops.dropout(jaxops.swiglu(h, h), 0.1, key=jax.random.key(0)), 1e-9)
        return jaxops.linear(h, w, out_dtype=F32).sum()

    for step in (
        jax.value_and_grad(autocast(model, "c=bf16")),
        autocast(jax.value_and_grad(model), "c=bf16"),
    ):
        assert (
            dtypes_of("linear_forward", step, W, X)
            == dtypes_of("linear_backward", step, W, X)
            == ["bfloat16"] * 2
        )
        assert_tracks_float32(step(W, X), jax.value_and_grad(model)(W, X))
    step = jax.grad(autocast(model, "c=bf16"))
    assert dtypes_of("gated_backward", step, W, X) == ["bfloat16"]
    assert dtypes_of("dropout", step, W, X) == ["bfloat16"] * 2
    column = jnp.array([[256.0], [1]])
    assert (
        jax.grad(autocast(lambda w: jaxops.linear(column, w).sum(), "c=bf16"))(jnp.ones((1, 1))).item() == 257
    )


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ({"platform": "tpu", "device_kind": "TPU v4"}, F16),
        ({"platform": "gpu", "device_kind": "Tesla T4", "compute_capability": "7.5"}, BF16),
    ],
)
def test_a_dtype_that_the_device_lacks_warns_and_falls_back(monkeypatch, device, dtype):
    monkeypatch.setattr(jax, "local_devices", lambda backend: [types.SimpleNamespace(**device)])
    with pytest.warns(RuntimeWarning, match=f"{device['device_kind']} can't compute in {dtype}"):
        np.testing.assert_array_equal(autocast(jnp.matmul, f"c={dtype}")(X, W), X @ W)
    other = F16 if dtype == BF16 else BF16
    assert (autocast(jnp.matmul, f"c={other}")(X, W) != X @ W).any()


def test_a_float32_policy_changes_nothing():
    np.testing.assert_array_equal(autocast(jnp.matmul, "f32", level="O2")(X, W), X @ W)


HALF_POLICIES = [
    "c=bf16",
    jnp.bfloat16,
    BF16,
    BF16.type,
    jaxops.get_policy("c=bf16"),
    jmp.get_policy("c=bf16"),
]


@pytest.mark.parametrize("policy", HALF_POLICIES, ids=repr)
def test_any_kind_of_policy_in_a_call_or_a_decorator(policy):
    class Layer:
        @autocast(policy, level="OD")
        def apply(self, x, w):
            return x @ w

    spellings = [
        autocast(jnp.matmul, policy),
        autocast(policy=policy, fn=jnp.matmul),
        autocast(policy)(jnp.matmul),
        autocast(policy=policy, fuse=True)(jnp.matmul),
        Layer().apply,
    ]
    x, w = jnp.full((2, 2), 257.0), jnp.eye(2)
    assert [rounding(fn)(x, w)[0, 0].item() for fn in spellings] == [256] * 5
    assert Layer.apply.__name__ == "apply"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: autocast(jnp.matmul), TypeError, "needs a policy, .* got only <.*matmul"),
        (lambda: autocast("c=bf16", jnp.matmul), TypeError, "fn must be a function; got 'c=bf16'"),
        (lambda: autocast(jnp.float16, jnp.matmul), TypeError, "fn must be a function; got .*float16"),
        (lambda: autocast("c=bf16")(3), TypeError, "fn must be a function; got 3"),
        (lambda: autocast(jnp.matmul, jnp.int8), TypeError, "got int8"),
        (lambda: autocast("c=bf16", level="O3"), ValueError, "got 'O3'"),
    ],
)
def test_a_call_that_is_neither_form(call, error, message):
    with pytest.raises(error, match=message):
        call()
