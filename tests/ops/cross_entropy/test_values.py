"""`linear_cross_entropy` against float64, and against Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops.ops.cross_entropy import oracle
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.ops.cross_entropy.support import assert_right, check, cotangent, inputs, loss, step
from tests.support import assert_normwise

EVERY_OPTION = {"label_smoothing": 0.2, "z_loss": 0.01, "soft_cap": 2.5}
# Tokens, K, V, the dtype and the options. Those with 300 tokens or more take several blocks.
CASES = {
    "plain": ((3, 5), 16, 50, F32, {}),
    "one token": ((), 3, 5, F32, {"reduction": "sum"}),
    "one class": ((4,), 3, 1, F32, {"z_loss": 0.1}),
    "no depth": ((4,), 0, 7, F32, {"reduction": "sum"}),
    "every option": ((2, 7), 9, 131, F32, EVERY_OPTION),
    "a far cap": ((7,), 9, 33, F32, {"soft_cap": 1e4}),
    "each token": ((2, 7), 9, 131, BF16, {"reduction": "none", "transpose_w": True, **EVERY_OPTION}),
    "float16": ((40,), 33, 515, F16, {"reduction": "sum", "label_smoothing": 1.0}),
    "deep": ((200,), 799, 140, BF16, {"transpose_w": True}),
    "blocks": ((3, 301), 8, 4099, BF16, {}),
    "blocks, each token": ((801,), 8, 4099, F32, {"reduction": "none", "transpose_w": True, **EVERY_OPTION}),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(implementation, case):
    tokens, k, n, dtype, options = CASES[case]
    check(*inputs(tokens, k, n, dtype, options.get("transpose_w"), 0.2), implementation, **options)


def test_the_oracle_is_optax():
    floats, labels = inputs((6,), 4, 9)

    def theirs(x, w, bias, weights):
        z = 2.5 * jnp.tanh((x @ w + bias) / 2.5)
        losses = optax.softmax_cross_entropy(z, optax.smooth_labels(jax.nn.one_hot(labels, 9), 0.2))
        return jnp.average(losses + 0.01 * jax.nn.logsumexp(z, -1) ** 2, weights=weights)

    with jax.enable_x64():
        out, gradients = jax.jit(jax.value_and_grad(theirs, range(4)))(*map(f64, floats.values()))
    exact = oracle.linear_cross_entropy(labels=labels, dout=1, **floats, **EVERY_OPTION)
    for got, wanted in zip((out, *gradients), exact.values(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10)


def test_float32_weights_get_a_gradient_that_was_never_rounded(implementation):
    floats, labels = inputs((24,), 16, 40)
    results = step(implementation=implementation, policy="c=bf16")(floats, labels, dout := cotangent(labels))
    assert_right(results, floats, labels, dout, BF16)
    assert (f64(results["dw"]) != rounded(results["dw"], BF16)).mean() > 0.9


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_dw_is_summed_in_float32_across_blocks(implementation, reduction):
    # Each token adds exactly -1/2 to dw[0, 0]. A bfloat16 sum of blocks would lose much of that.
    floats = {"x": jnp.ones((9001, 1), BF16), "w": jnp.zeros((1, 4096), BF16)}
    floats["bias"] = jnp.full(4096, -jnp.inf).at[:2].set(0)
    labels = jnp.zeros(9001, int)
    dout = jnp.ones_like(cotangent(labels, reduction))
    dw = step(implementation=implementation, reduction=reduction)(floats, labels, dout)["dw"]
    np.testing.assert_array_equal(f64(dw[0, :3]), rounded([-4500.5, 4500.5, 0], BF16))


@pytest.mark.parametrize("scale", [2.0**-20, 1, 2.0**24])
def test_small_gradients_survive_float16(implementation, scale):
    floats, labels = inputs((600,), 8, 5000)
    labels = labels % 10  # The other classes get only small probabilities.
    results = step(implementation=implementation, policy="c=f16")(floats, labels, jnp.float32(scale))
    assert_right(results, floats, labels, scale, F16)
    floats |= {name: rounded(floats[name], F16) for name in ("x", "w")}
    exact = oracle.linear_cross_entropy(labels=labels, dout=scale, **floats)
    assert_normwise(results["dw"][:, 10:], exact["dw"][:, 10:], F16)


def test_each_token_keeps_its_gradient_beside_far_larger_ones(implementation):
    floats, labels = inputs((8,), 16, 64)
    dout = 1e4 ** -jnp.arange(8.0)
    dx = step(implementation=implementation, policy="c=f16", reduction="none")(floats, labels, dout)["dx"]
    floats |= {name: rounded(floats[name], F16) for name in ("x", "w")}
    exact = oracle.linear_cross_entropy(labels=labels, dout=dout, reduction="none", **floats)["dx"]
    for row, wanted in zip(np.asarray(dx), exact, strict=True):
        assert_normwise(row, wanted, F16)


def test_large_logits_and_confident_predictions(implementation):
    x, w = jnp.array([[1.0], [1.0]]), jnp.array([[30000.0, 29992.0, -30000.0]])
    for label in (0, 1):
        floats, labels = {"x": x, "w": w}, jnp.array([label, -100])
        results = step(implementation=implementation)(floats, labels, jnp.float32(1))
        exact = oracle.linear_cross_entropy(x, w, labels, 1)
        np.testing.assert_allclose(results["out"], exact["out"], rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(results["dw"], exact["dw"], rtol=1e-6, atol=1e-7)


def test_smoothing_ignores_an_offset_that_the_logits_share(implementation):
    floats, labels = inputs((9,), 4, 500)
    floats = {"x": jnp.round(floats["x"]), "w": jnp.round(8 * floats["w"]) / 8}  # The sums below are exact.
    shifted = loss(
        floats | {"bias": jnp.full(500, 1e6)}, labels, label_smoothing=0.1, implementation=implementation
    )
    exact = oracle.linear_cross_entropy(**floats, labels=labels, dout=1, label_smoothing=0.1)
    assert_normwise(shifted, exact["out"])


def test_a_class_stays_ruled_out_under_a_cap(implementation):
    floats, labels = inputs((9,), 4, 64)
    floats["bias"], labels = floats["bias"].at[40:].set(-jnp.inf), labels % 40
    results = step(implementation=implementation, soft_cap=2.0)(floats, labels, jnp.float32(1))
    fewer = floats | {name: floats[name][..., :40] for name in ("w", "bias")}
    assert not results["dw"][:, 40:].any() and not results["dbias"][40:].any()
    kept = results | {name: results[name][..., :40] for name in ("dw", "dbias")}
    assert_right(kept, fewer, labels, 1, soft_cap=2.0)


def test_a_bias_can_rule_classes_out(implementation):
    floats, labels = inputs((9,), 4, 1100)
    floats["bias"] = floats["bias"].at[:700].set(-jnp.inf)
    check(floats, (700 + labels % 400).at[0].set(-100), implementation)
    assert loss(floats, labels.at[0].set(0), implementation=implementation) == np.inf


def test_ignored_tokens_are_never_read(implementation):
    floats, labels = inputs((9,), 4, 40, ignored=0.4)
    spoiled = floats | {name: floats[name].at[labels < 0].set(np.nan) for name in ("x", "weights")}
    for reduction in ("mean", "none"):
        dout = cotangent(labels, reduction)
        results = step(implementation=implementation, reduction=reduction)(spoiled, labels, dout)
        assert_right(results, floats, labels, dout, reduction=reduction)


def test_a_weight_of_zero_has_a_gradient(implementation):
    floats, labels = inputs((9,), 4, 40)
    check(floats | {"weights": floats["weights"].at[:5].set(0)}, labels, implementation)


@pytest.mark.parametrize("tokens", [(0,), (2, 0), (5,), (600,)], ids=str)
def test_the_mean_of_no_tokens_is_zero(implementation, tokens):
    floats, labels = inputs(tokens, 4, 4096)
    results = step(implementation=implementation)(floats, jnp.full_like(labels, -100), jnp.float32(1))
    assert not any(np.any(result) for result in results.values())


def test_what_is_not_finite_shows(implementation):
    floats, labels = inputs((4,), 4, 300)
    run = step(implementation=implementation, reduction="none")
    wrong = run(floats, jnp.array([0, 300, -1, -100]), jnp.ones(4))["out"]
    np.testing.assert_array_equal(np.isnan(wrong), [False, True, True, False])
    assert np.isnan(step(implementation=implementation)(floats, labels + 1, jnp.float32(1))["out"])
    for bad in (np.nan, np.inf):
        for results in (
            run(floats | {"x": floats["x"].at[1, 2].set(bad)}, labels, jnp.ones(4)),
            run(floats, labels, jnp.ones(4).at[1].set(bad)),
        ):
            np.testing.assert_array_equal(np.isfinite(results["dx"]).all(1), [True, False, True, True])
            assert not np.isfinite(results["dw"]).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32", "int64"])
def test_labels_of_any_integer_dtype(dtype):
    floats, labels = inputs((4,), 4, 300)
    with jax.enable_x64(dtype == "int64"):
        labels = np.array([0, 127, 5, 156 if dtype == "uint8" else 2], dtype)  # 156 is -100 in eight bits.
        exact = oracle.linear_cross_entropy(labels=labels.astype(int), dout=1, **floats)["out"]
        assert_normwise(loss(floats, labels), exact)
        if dtype == "int64":
            assert np.isnan(loss(floats, labels + 2**32))


def test_a_mask_as_weights_and_other_ignored_labels():
    floats, labels = inputs((6,), 4, 9)
    x, w, mask = floats["x"], floats["w"], np.asarray(labels != 8)
    masked = jaxops.linear_cross_entropy(x, w, labels, weights=mask, reduction=" Mean", ignore_index=None)
    assert_normwise(masked, oracle.linear_cross_entropy(x, w, labels, 1, ignore_index=8)["out"])
    assert_normwise(jaxops.linear_cross_entropy(x, w, labels, ignore_index=8), f64(masked))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"w": jnp.ones((5, 9))}, ValueError, r"got x \(6, 4\) and w \(5, 9\)"),
        ({"w": jnp.ones((4, 0))}, ValueError, r"at least one class; got shape \(4, 0\)"),
        ({"x": jnp.ones((6, 4), int)}, TypeError, "x must be .* got int32"),
        ({"labels": jnp.ones(6)}, TypeError, "labels must be integers.* got float32"),
        ({"labels": jnp.ones(6, bool)}, TypeError, "labels must be integers.* got bool"),
        ({"labels": jnp.ones((6, 9))}, ValueError, r"labels must have shape \(6,\).* got \(6, 9\)"),
        ({"labels": [0] * 6}, TypeError, "labels must be an array; got list"),
        ({"bias": jnp.ones(4)}, ValueError, r"bias must have shape \(9,\).* got \(4,\)"),
        ({"weights": jnp.ones(9)}, ValueError, r"weights must have shape \(6,\).* got \(9,\)"),
        ({"weights": jnp.ones(6, complex)}, TypeError, "weights must be real; got complex64"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer.* got 1.5"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1; got 1.5"),
        ({"label_smoothing": "0.1"}, TypeError, "label_smoothing must be a number.* got '0.1'"),
        ({"z_loss": -1e-4}, ValueError, "z_loss must be .* got -0.0001"),
        ({"z_loss": np.nan}, ValueError, "z_loss must be .* got nan"),
        ({"z_loss": np.inf}, ValueError, "z_loss must be .* got inf"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be .* got 0"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of .* got 'avg'"),
        ({"implementation": "pallas_gpu"}, ValueError, "can't run cross_entropy_forward"),
    ],
)
def test_bad_arguments(change, error, message):
    floats, labels = inputs((6,), 4, 9)
    with pytest.raises(error, match=message):
        jaxops.linear_cross_entropy(**floats | {"labels": labels} | change)
