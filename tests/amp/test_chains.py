"""At O1 the steps between products are float32, and the backward recomputes them."""

import cProfile
import functools
import pstats
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.nn import gelu, log_softmax, relu, sigmoid, silu, softmax

import jaxops
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, assert_tracks_float32, normal, rounding, saved_for_backward

X, W = normal(0, (48, 8), F32), normal(1, (8, 8), F32, 0.4)
autocast = functools.partial(jaxops.autocast, policy="c=bf16")
both_ways = pytest.mark.parametrize("fuse", [False, True], ids=["unfused", "fused"])


def on_product(fn, values, policy, fuse, dtype=F32):
    """`fn` of a product whose result is exactly these values."""
    x = jnp.asarray(values, dtype)
    step = jaxops.autocast(lambda x, w: fn(x @ w), policy, fuse=fuse)
    return rounding(step)(x, jnp.eye(x.shape[-1], dtype=dtype))


@both_ways
@pytest.mark.parametrize(
    ("fn", "product", "expected"),
    [
        (
            lambda z: -jnp.log(1 - jnp.clip(sigmoid(z), 1e-6, 1 - 1e-6)),
            20,
            -np.log(1 - f64(F32.type(1 - 1e-6))),
        ),
        (lambda z: 1 - sigmoid(z), 8, 1 / (1 + np.exp(8))),
        (lambda z: (z + 0.001) - z, 1, 0.001),
        (lambda z: jnp.pad(z, 1, constant_values=1.001)[0] - 1, 1, 0.001),
    ],
)
def test_steps_and_constants_are_not_rounded(fn, product, expected, fuse):
    np.testing.assert_allclose(on_product(fn, [[product] * 2], "c=bf16", fuse), expected, rtol=3e-4)


@both_ways
def test_a_16_bit_program_is_rounded_at_the_end_of_the_chain_and_at_its_casts(fuse):
    whole, cut = (lambda z: 1 - sigmoid(z)), (lambda z: 1 - sigmoid(z.astype(F32)).astype(BF16))
    result = on_product(whole, [[8, 8]], "c=bf16", fuse, BF16)
    assert result.dtype == BF16 and f64(result)[0, 0] == rounded(1 / (1 + np.exp(8)), BF16)
    assert f64(on_product(cut, [[8, 8]], "c=bf16", fuse, BF16))[0, 0] == 0


@both_ways
def test_a_sum_of_float16_products_may_leave_its_range(fuse):
    fn = jaxops.autocast(lambda x, w, v: (x @ w + x @ v) / 1e4, "c=f16", fuse=fuse)
    assert rounding(fn)(jnp.full((1, 4), 100.0), *[jnp.full((4, 1), 100.0)] * 2).item() == 8


def distance(a, b):
    return jnp.linalg.norm(a - b, axis=-1)


def unit(z):
    return (z / 70000 + 1) / 2


# PyTorch runs these in float32 under autocast. Each gets values up to 60,000 of either sign.
SENSITIVE = {
    "pow": lambda z: (z**3, abs(z) ** 1.5, 2 ** (z / 1000)),
    "reciprocal": lambda z: (1 / z, 3e-4 / z, lax.rsqrt(abs(z))),
    "inverses": lambda z: (jnp.arccos(unit(z)), jnp.arcsin(unit(z)), lax.erf_inv(unit(z)), jnp.tan(z / 7)),
    "exponentials": lambda z: [f(z / 999) for f in (jnp.exp, jnp.expm1, jnp.cosh, jnp.sinh, jax.nn.softplus)],
    "logarithms": lambda z: [f(unit(z)) for f in (jnp.log, jnp.log2, jnp.log10, jnp.log1p)],
    "sums": lambda z: (abs(z).sum(), jnp.cumsum(abs(z)), z[0].prod(), jnp.cumprod(z[0])),
    "softmax": lambda z: (softmax(z / 7777), softmax(-z / 7777), log_softmax(2 * z)),
    "norms": lambda z: (
        jnp.linalg.norm(z),
        z / jnp.linalg.norm(z, axis=-1, keepdims=True),
        jax.nn.standardize(z),
    ),
    "distances": lambda z: (
        distance(z[0], -z[1]),
        distance(z[:, None], z[None] + 1),
        optax.cosine_similarity(z, z + 9),
    ),
    "l1, mse and huber": lambda z: (
        abs(z - -z).mean(),
        ((z - -z) ** 2).mean(),
        optax.huber_loss(z, -z).mean(),
    ),
    "cross-entropies": lambda z: (
        optax.softmax_cross_entropy_with_integer_labels(2 * z, jnp.arange(2)),
        optax.sigmoid_binary_cross_entropy(z, 0.3).sum(),
        optax.kl_divergence(log_softmax(z), softmax(z / 7777)),
    ),
    "margins": lambda z: (
        optax.hinge_loss(2 * z, -1.0),
        relu(z[0] - z[1] + 0.1),
        relu(distance(z[0], z[1]) - distance(z[0], z[0] + 1) + 1),
        jnp.logaddexp(0, -2 * z),
    ),
    "poisson": lambda z: jnp.exp(z / 999) - 3 * z,
}


@both_ways
@pytest.mark.parametrize("name", SENSITIVE)
def test_what_pytorch_keeps_in_float32_is_as_in_float32(name, fuse):
    values = np.array([[60000, -49984, 300.25, 0.125], [-60000, 49984, -7.5, 1025]], F32)
    results, wanted = on_product(SENSITIVE[name], values, "c=f16", fuse), rounding(SENSITIVE[name])(values)
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        assert np.isfinite(exact).all()
        np.testing.assert_allclose(got, exact, rtol=1e-5)


def activations(fn, *arguments, **options):
    """The dtypes of the saved arrays that have a row of X for each row."""
    saved = saved_for_backward(autocast(fn, **options), *arguments)
    return sorted(each.dtype.name for each in saved if each.size >= X.size)


def norm(z):
    centred = z - z.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-6)


@pytest.mark.parametrize(
    "between",
    [gelu, relu, norm, lambda z: silu(z) * z + jnp.where(z > 0, 1, z), jax.jit(lambda z: norm(gelu(z)))],
)
def test_a_chain_saves_its_input_and_a_product_its_operand(between):
    assert activations(lambda x, w: between(x @ w) @ w, X, W) == ["bfloat16"] * 3


def test_a_chain_is_not_split_by_the_order_of_the_program():
    assert activations(lambda x, w: (silu(x @ w) * (X @ w.T)) @ w, X, W) == ["bfloat16"] * 5


@pytest.mark.parametrize("between", [norm, lambda z: softmax(jnp.tile(z, 2))[:, :8]], ids=["norm", "softmax"])
def test_reductions_are_saved_and_not_repeated(between):
    fn = autocast(lambda x, w: between(x @ w) @ w)
    assert [each.dtype for each in saved_for_backward(fn, X, W) if each.size == len(X)] == [F32] * 2


def test_masks_and_one_hots_are_made_again_and_not_saved():
    def fn(x, w):
        bias = jnp.where(jnp.tri(48, 8, dtype=bool), 0.0, -9)
        return jnp.tanh(x @ w + bias) * jax.nn.one_hot(jnp.arange(48) % 8, 8)

    assert activations(fn, X, W) == ["bfloat16"] * 2


def test_a_stream_that_is_only_compared_and_multiplied_is_not_saved_in_float32():
    def fn(x, w):
        h = relu(x @ w)
        return relu(h + h @ w)

    assert set(activations(fn, X, W)) == {"bfloat16", "bool"}


def rectified_stream(x, w):
    h = relu(x @ w)
    h = relu(h + h @ w)
    return h @ w + h


@both_ways
@pytest.mark.parametrize(("policy", "saves_a_mask"), [("c=bf16", False), ("c=f16", True)])
def test_a_relu_reads_its_sign_from_the_next_products_copy_unless_that_may_underflow(
    policy, saves_a_mask, fuse
):
    assert ("bool" in activations(rectified_stream, X, W, policy=policy, fuse=fuse)) == saves_a_mask


@both_ways
@pytest.mark.parametrize(("policy", "size"), [("c=bf16", 1e-30), ("c=bf16", 1), ("c=f16", 1e-9)])
def test_a_rectified_stream_keeps_its_gradient_however_small_it_is(policy, size, fuse):
    def loss(stream):
        h = relu(stream + 0 * (X @ W))
        return ((h @ W + h) * X).sum()

    got = rounding(jax.grad(autocast(loss, policy=policy, fuse=fuse)))(X * size)
    np.testing.assert_array_equal(got != 0, X > 0)
    assert_tracks_float32([got], [jax.grad(loss)(X * size)])


def top_two(z):
    gates = softmax(z)
    return jnp.where(gates >= lax.top_k(gates, 2)[0][:, -1:], gates, 0), gates


def below_the_largest(z):
    gates = sigmoid(z)
    return jnp.where(gates < gates.max(-1, keepdims=True), gates, 0), gates


def clipped(z):
    ratio = jnp.exp(z / 512)
    return 512 * jnp.clip(ratio, 0.9995, 1.0005), ratio


@both_ways
@pytest.mark.parametrize("decide", [top_two, below_the_largest, clipped])
def test_the_backward_makes_the_decisions_of_the_forward(decide, fuse):
    """A product also reads the value that is compared, and so has a 16-bit copy of it."""
    x, w = (jnp.round(4 * each) / 8 for each in (X, W * 2))  # Their product is exact.

    def loss(x):
        chosen, compared = decide(x @ w + jnp.arange(8) / 1000)
        return (chosen @ W * X).sum() + 0.01 * (compared @ W).sum()

    assert_tracks_float32([rounding(jax.grad(autocast(loss, fuse=fuse)))(x)], [jax.grad(loss)(x)])


@both_ways
def test_the_backward_is_finite_where_the_forward_is(fuse):
    """Most of the probabilities are below float16's range."""

    def divergence(x):
        p = softmax(8 * (x @ W))
        return (p @ W).sum() + (p * (jnp.log(p) - log_softmax(X))).sum()

    gradient = rounding(jax.grad(autocast(divergence, policy="c=f16", fuse=fuse)))(X)
    assert_tracks_float32([gradient], [jax.grad(divergence)(X)])


def test_any_other_stream_is_saved_as_it_is():
    def loss(w, x):
        h = x @ w + 100
        return (norm(h + norm(h) @ w) * X).sum()

    assert "float32" in activations(loss, W, X)
    assert_normwise(rounding(jax.grad(autocast(loss)))(W, X) / 2, f64(jax.grad(loss)(W, X)) / 2, BF16)


@pytest.mark.parametrize(
    "options", [{"level": "OD"}, {"level": "O2"}, {"promote": False}, {"low": ["tanh"]}], ids=str
)
def test_other_settings_recompute_nothing(options):
    def tanhs(**options):
        step = jax.value_and_grad(autocast(lambda w, x: jnp.tanh(x @ w).sum(), **options))
        return sum(row.calls for row in jaxops.explain(step)(W, X).rows if row.op == "tanh")

    assert (tanhs(**options), tanhs()) == (1, 2)


@pytest.mark.parametrize("run", [jax.jit, rounding], ids=["excess precision", "every rounding"])
@pytest.mark.parametrize(
    "chain",
    [
        lambda z: -log_softmax(jnp.tile(z, 2))[:, 0].sum(),
        lambda z: jnp.square(softmax(jnp.tile(z, 2))).sum(),
        lambda z: jnp.tile(z * 0.37, 2).max(-1).sum(),
    ],
    ids=["log_softmax", "softmax", "max"],
)
def test_saved_reductions_fit_the_saved_input(chain, run):
    """Large products are rounded by much, and XLA may skip that rounding in the forward alone."""
    x, w = normal(2, (48, 8), BF16, 30).astype(F32), W.astype(BF16).astype(F32)
    got = run(jax.grad(autocast(lambda x: chain(x @ w))))(x)
    dz = jax.grad(chain)(jnp.asarray(rounded(f64(x) @ f64(w), BF16), F32))
    np.testing.assert_allclose(got, f64(dz) @ f64(w).T, atol=0.02)


def test_results_that_no_gradient_reaches_stay_that_way():
    def loss(w):
        z = X @ w
        doubled, fixed = 2 * z, lax.stop_gradient(z) + 1
        return doubled.sum() + lax.while_loop(lambda h: h.sum() < 0, lambda h: -h, fixed).sum()

    assert_tracks_float32([jax.jit(jax.grad(autocast(loss)))(W)], [jax.grad(loss)(W)])


def test_effects_run_once_and_in_order():
    seen = []

    def loss(w):
        h = jnp.tanh(X @ w)
        io_callback(lambda h: seen.append("late"), None, lax.stop_gradient(jnp.sin(h @ w)), ordered=True)
        io_callback(lambda h: seen.append("early"), None, lax.stop_gradient(h), ordered=True)
        return jnp.cos(h).sum()

    jax.block_until_ready(jax.jit(jax.grad(autocast(loss)))(W))
    jax.effects_barrier()
    assert seen == ["late", "early"]


def test_chains_that_differ_only_in_a_constant_or_a_rule_are_told_apart():
    leaky = jax.custom_jvp(relu.fun)
    leaky.defjvps(lambda dz, out, z: dz)

    def gradients(wrap):
        steps = [lambda z, c=c: relu(z) * c for c in (1.0, 2.0)] + [lambda z: leaky(z) * 2.0]
        return [jax.grad(wrap(lambda w, step=step: step(X @ w).sum()))(W) for step in steps]

    assert_tracks_float32(gradients(autocast), gradients(lambda fn: fn))


def test_scopes_reach_the_compiled_program():
    def fn(x, w):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = jnp.tanh(x @ w)
        return x

    text = jax.jit(autocast(fn)).lower(X, W).as_text(debug_info=True)
    assert "first/jit(jaxops_chain)" in text and "second/jit(jaxops_chain)" in text


def test_deep_models_trace_with_no_more_work_than_plain_jax():
    def loss(layers, x):
        return functools.reduce(lambda h, w: gelu(h @ w), layers, x).sum()

    def calls(fn):
        with cProfile.Profile() as profile:
            jax.make_jaxpr(jax.grad(fn))([W] * 100, X)
        return pstats.Stats(profile).total_calls

    assert calls(autocast(loss)) <= 1.5 * calls(loss)


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, lambda fn: jax.jit(jax.value_and_grad(fn))])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_debug_infs_shows_the_users_line(around, dtype):
    def fn(x):
        z = x @ x
        return jnp.exp(z).sum()  # It overflows here.

    with jax.debug_infs(), pytest.raises(FloatingPointError) as caught:
        around(autocast(fn, policy=f"c={dtype}"))(jnp.full((4, 4), 30.0))
    assert "# It overflows here." in "".join(traceback.format_exception(caught.value))


def test_searchsorted_is_no_opaque_call(recwarn):
    fn = autocast(lambda x, w: jnp.searchsorted(jnp.arange(-4.0, 4), x @ w))
    assert fn(jnp.eye(8), jnp.eye(8) / 2)[0].tolist() == [5] + [4] * 7 and not recwarn
