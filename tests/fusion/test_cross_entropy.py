"""`fuse=True` finds a cross-entropy however it is spelled, and keeps its meaning."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.fusion import losses
from tests.fusion.losses import NEAR_MISSES, SUMMED, UNSUMMED, integer
from tests.fusion.support import assert_same_in_float32, differentiated, fusing, listed
from tests.support import example, normal, product_dtypes, rounding, saved_for_backward

OP, K, V = "linear_cross_entropy", 6, 37
LABELS = jnp.array([[0, 36, 5, 2, 9], [1, 1, 20, 0, 7]])
OUT_OF_RANGE = jnp.array([[0, -1, -100, 2, V], [-V, 1, -V - 1, 1000, 7]])


def inputs(k=K, n=V, dtype=F32):
    return normal(0, (2, 5, k), dtype), normal(1, (k, n), dtype, k**-0.5), normal(2, (n,), dtype)


def model(loss):
    return lambda x, w, b, labels=LABELS: loss(x @ w + b, labels)


def ops(fn, *arguments, **options):
    return [fusion.op for fusion in jaxops.explain(fusing(fn, **options))(*arguments).fused]


def of_the_loss(fn):
    """As `has_aux` differentiates it."""

    def split(*arguments):
        out = fn(*arguments)
        return (out[0].sum(), out) if isinstance(out, tuple) else (out.sum(), out)

    return jax.value_and_grad(split, (0, 1, 2), has_aux=True)


def products(fn, *arguments, **options):
    jaxpr = jaxops.explain(of_the_loss(fusing(fn, **options)))(*arguments)
    return 3 + any(row.op == "cross_entropy_backward" for row in jaxpr.kernels)


def assert_same(got, wanted):
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6 * np.nan_to_num(f64(theirs)).max())


@pytest.mark.parametrize("name", SUMMED | UNSUMMED)
def test_spellings(name):
    fn = model((SUMMED | UNSUMMED)[name])
    assert listed(fusing(fn), *inputs()) == [f"{OP} bias"], jaxops.explain(fusing(fn))(*inputs()).near_misses
    assert products(fn, *inputs()) == (3 if name in SUMMED else 4)
    step = jax.jit(lambda *arrays: [of_the_loss(each)(*arrays) for each in (fusing(fn, policy="c=f32"), fn)])
    for labels in (LABELS, OUT_OF_RANGE):
        assert_same(*step(*inputs(), labels))


@pytest.mark.parametrize("loss", [losses.by_hand, losses.less_the_maximum])
def test_a_maximum_with_a_derivative_cancels(loss):
    """It doesn't for a label out of range, but that token's loss is NaN."""
    assert ops(model(loss), *inputs()) == [OP]
    assert_same_in_float32(model(loss), *inputs())


def test_a_maximum_with_a_derivative_leaves_no_gradient_in_a_masked_token():
    def masked(z, labels):
        z = z - z.max(-1, keepdims=True)
        return jnp.where((labels >= 0) & (labels < z.shape[-1]), losses.integer(z, labels), 0).sum()

    fn = functools.partial(model(masked), labels=OUT_OF_RANGE)
    assert ops(fn, *inputs()) == [OP]
    assert_same_in_float32(fn, *inputs())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    loss, why = NEAR_MISSES[name]
    report = jaxops.explain(fusing(model(loss), policy="c=f32"))(*inputs())
    assert [fusion.op for fusion in report.fused] == ["linear"]
    reasons = [miss for miss in report.near_misses if miss.op == OP]
    assert why is None or (len(reasons) == 1 and why in reasons[0].why and ".py:" in reasons[0].source)


def test_a_softmax_that_is_no_loss_is_no_near_miss():
    def router(x, w, b):
        z = x @ w
        return lax.top_k(jax.nn.softmax(z), 2)[0], jnp.square(jax.nn.logsumexp(z, -1)).mean()

    report = jaxops.explain(fusing(router))(*inputs())
    assert OP not in [each.op for each in (*report.fused, *report.near_misses)]


def test_every_result_can_be_differentiated():
    assert_same_in_float32(lambda *arrays: model(losses.with_metrics)(*arrays)[1][1:], *inputs())
    assert_same_in_float32(model(losses.with_metrics), *inputs())


def test_two_heads_and_learned_weights():
    def two_heads(x, w, b):
        weights = jax.nn.relu(x[..., 0])
        return (weights * integer(x @ w, LABELS)).mean() + integer(
            jnp.sin(x) @ w + b, LABELS.T.reshape(2, 5)
        ).mean()

    def one_sum(x, w, b):
        return (integer(x @ w, LABELS) + integer(jnp.sin(x) @ w + b, LABELS)).mean()

    assert products(two_heads, *inputs()) == 3
    for fn in (two_heads, one_sum):
        assert listed(fusing(fn), *inputs()) == [OP, f"{OP} bias"]
        assert_same_in_float32(fn, *inputs())


def test_labels_that_come_from_the_logits_stay_right():
    assert_same_in_float32(model(lambda z, _: integer(z, z.argmax(-1)).mean()), *inputs())


def test_argmax_takes_the_first_of_equals_and_any_nan(implementation):
    if implementation.startswith("pallas"):
        pytest.skip("XLA runs the cross-entropy on accelerators")
    n = 70000
    x, w = jnp.array([[0.0, 0], [1, 0], [0, 1], [-1, 0]]), np.zeros((2, n), F32)
    w[0, [700, 701, 69999]], w[1, [5, 69000]] = 1, (1, 2)

    def fn(x, w):
        return integer(z := x @ w, jnp.zeros(4, int)).mean(), z.argmax(-1)

    with jaxops.config(implementation=implementation):
        run = jax.jit(fusing(fn))
        np.testing.assert_array_equal(run(x, w)[1], [0, 700, 69000, 0])
        w[0, [900, 902, 50000]] = np.nan
        np.testing.assert_array_equal(run(x, w)[1], [900] * 4)


def long_model(x, w, b):
    return functools.reduce(lambda x, _: jnp.sin(x), range(70), x) @ w + b


LAYERS = {
    "tied": lambda x, w, b: x @ w.T.copy().T,
    "einsum": lambda x, w, b: jnp.einsum("btk,vk->btv", x, w.T),
    "linen": lambda x, w, b: linen.Dense(V).apply({"params": {"kernel": w, "bias": b}}, x),
    "attend": lambda x, w, b: linen.Embed(V, K).apply({"params": {"embedding": w.T}}, x, method="attend"),
    "bias after a slice": lambda x, w, b: jnp.concatenate([x, x], 1).dot(w)[:, ::2] + b,
    "in a jit": jax.jit(lambda x, w, b: jnp.tanh(x) @ w + b),
    "in a deep jit": functools.reduce(lambda f, _: jax.jit(lambda *a: f(*a)), range(5), long_model),
    "in a jit that is called twice": lambda x, w, b: (f := jax.jit(long_model))(f(x, w, b)[..., :K], w, b),
    "in a checkpoint": jax.checkpoint(lambda x, w, b: jnp.tanh(x) @ w),
    "in a checkpoint, with what follows": jax.checkpoint(
        lambda x, w, b: 3 * jnp.tanh(long_model(x, w, b) / 3)
    ),
    "in a jit in a checkpoint": jax.checkpoint(jax.jit(long_model)),
    "in a checkpoint in a jit": jax.jit(jax.checkpoint(long_model)),
    "in a checkpoint with other results": lambda x, w, b: jax.checkpoint(lambda x: (x, x @ w, 2 * x))(x)[1],
    "a learned temperature": lambda x, w, b: (x @ w) * jnp.exp(b[0]),
    "a learned temperature after the bias": lambda x, w, b: (x @ w + b) / jnp.exp(b[0]),
    "a temperature for each token": lambda x, w, b: (x @ w) / jnp.exp(x[..., :1]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    def fn(x, w, b):
        return integer(LAYERS[name](x, w, b), LABELS).mean()

    assert OP in ops(fn, *inputs()) and products(fn, *inputs()) == 3
    assert_same_in_float32(fn, *inputs())


@pytest.mark.parametrize("maps_outside", [0, 1, 2])
def test_equinox(maps_outside):
    def fn(x, w, b):
        layer = eqx.tree_at(
            lambda m: (m.weight, m.bias), eqx.nn.Linear(K, V, key=jax.random.key(0)), (w.T, b)
        )
        layer = functools.reduce(lambda f, _: jax.vmap(f), range(2 - maps_outside), layer)
        loss = functools.reduce(
            lambda f, _: jax.vmap(f), range(maps_outside), lambda x, y: integer(layer(x), y)
        )
        return loss(x, LABELS).mean()

    assert ops(fn, *inputs()) == [OP] and products(fn, *inputs()) == 3
    assert_same_in_float32(fn, *inputs())


@pytest.mark.long
@pytest.mark.parametrize("name", ["optax", "log_softmax", "one sum", "metrics"])
@pytest.mark.parametrize("widened", [False, True])
def test_a_model_in_16_bits(name, widened):
    fn = model(lambda z, labels: SUMMED[name](z.astype(F32) if widened else z, labels))
    for policy in ("c=bf16", "c=f32"):
        assert ops(fn, *inputs(dtype=BF16), policy=policy) == [OP]
        assert products(fn, *inputs(dtype=BF16), policy=policy) == 3
        got = jax.jit(of_the_loss(fusing(fn, policy=policy)))(*inputs(dtype=BF16))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, of_the_loss(fn)(*inputs(dtype=BF16)))
    exact = of_the_loss(fn)(*(each.astype(F32) for each in inputs(dtype=BF16)))
    for ours, theirs in zip((got[0][0], *got[1]), (exact[0][0], *exact[1]), strict=True):
        assert np.linalg.norm(f64(ours) - f64(theirs)) <= 5e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("policy", ["c=bf16", "c=f16"])
def test_it_is_more_accurate_than_without_fusion(policy):
    fn = model(lambda z, labels: integer(4 * z, labels).mean())
    arguments = [each.astype(F32) for each in inputs(64, 500, BF16)]  # Rounding them is the same in both.
    exact = of_the_loss(fn)(*arguments)[1]
    fused, unfused = (
        rounding(of_the_loss(fusing(fn, policy=policy, fuse=fuse)))(*arguments)[1] for fuse in (True, False)
    )
    for ours, theirs, wanted in zip(fused, unfused, exact, strict=True):
        assert np.linalg.norm(ours - wanted) < np.linalg.norm(theirs - wanted)


def test_a_mean_of_many_tokens_keeps_its_gradient_in_float16():
    def fn(x, w, b):
        return 1e-9 * integer(x @ w, LABELS).mean()

    dw, exact = (of_the_loss(each)(*inputs())[1][1] for each in (fusing(fn, policy="c=f16"), fn))
    assert np.linalg.norm(f64(dw) - f64(exact)) <= 1e-3 * np.linalg.norm(f64(exact))


@pytest.mark.parametrize(
    "product, dtype",
    [
        (lambda x, w: jnp.matmul(x, w, precision="highest"), "f32"),
        (lambda x, w: x.astype(BF16).astype(F32) @ w, "f32"),
        (lambda x, w: x.astype(BF16).astype(F32) @ w.astype(BF16).astype(F32), "bf16"),
        (lambda x, w: (x @ w).astype(F16), "bf16"),
    ],
)
@pytest.mark.filterwarnings("ignore:autocast")
def test_a_request_for_precision_is_kept_and_fused(product, dtype):
    def fn(x, w, b):
        return integer(product(x, w), LABELS).mean()

    assert ops(fn, *inputs()) == [OP]
    assert set(product_dtypes(fusing(fn), *inputs(), platform="tpu")) == {dtype}


@pytest.mark.parametrize(
    "options", [{"full": ["linear_cross_entropy"]}, {"full": ["exp"]}, {"full_scopes": ["losses.py"]}]
)
def test_the_user_can_keep_it_out(options):
    assert OP not in ops(model(SUMMED["log_softmax"]), *inputs(), **options)


def test_a_scan_saves_neither_logits_nor_gradients():
    def fn(x, w, b):
        return lax.scan(
            lambda total, each: (total + integer(each[0] @ w, each[1]).sum(), None), 0.0, (x, LABELS)
        )[0]

    assert max(each.size for each in saved_for_backward(fusing(fn), *inputs())) == K * V
    assert_same_in_float32(fn, *inputs())


def test_under_a_checkpoint_that_saves_products():
    fn = jax.checkpoint(model(SUMMED["optax"]), policy=jax.checkpoint_policies.dots_saveable)
    assert ops(lambda *arrays: fn(*arrays), *inputs()) == [OP]
    assert_same_in_float32(lambda *arrays: fn(*arrays), *inputs())


@pytest.mark.parametrize("name", ["metrics", "indexed"])
def test_second_derivatives_and_forward_mode(name):
    def fn(x, w, b):
        return jax.tree.leaves(model(SUMMED[name])(x, w, b))[0]

    assert_same_in_float32(fn, *inputs(), transform=lambda f: differentiated(jax.grad(f, (0, 1, 2))))
    with jaxops.config(forward_mode=True):
        assert_same_in_float32(fn, *inputs(), transform=lambda f: jax.jit(lambda *xs: jax.jvp(f, xs, xs)))


@pytest.mark.long
@pytest.mark.parametrize("engine", ["explicit", "explicit, by vocabulary", "auto", "shard_map"])
def test_on_a_mesh(engine):
    by_words = "vocabulary" in engine
    specs = P("data"), P(None, "model" if by_words else None), P("model" if by_words else None), P("data")

    def fn(x, w, b, labels):
        z = x @ w + b
        if engine == "auto":
            z = lax.with_sharding_constraint(z, P("data", None, "model"))
        loss = SUMMED["optax, smoothed" if by_words else "masked"](z, labels)
        return loss, (z.argmax(-1) == labels).mean()

    kind = AxisType.Explicit if engine.startswith("explicit") else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        step = fn
        if engine == "shard_map":
            step = jax.shard_map(
                lambda *shards: lax.pmean(fn(*shards), "data"), in_specs=specs, out_specs=P()
            )
        arguments = jax.device_put((*inputs(n=38), LABELS), specs)
        assert ops(step, *arguments) == [OP]
        assert_same(
            *(jax.jit(of_the_loss(each))(*arguments) for each in (fusing(step, policy="c=f32"), step))
        )


def test_llama():
    llama = example("llama")
    config = llama.Config(num_hidden_layers=1)
    params = jax.eval_shape(functools.partial(llama.init, config), jax.random.key(0))
    step = jax.grad(fusing(functools.partial(llama.loss, config)))
    report = jaxops.explain(step)(params, jax.ShapeDtypeStruct((1, 513), "i4"))
    assert [fusion.calls for fusion in report.fused if fusion.op == OP] == [1]
    assert [row.op for row in report.kernels if "entropy" in row.op] == ["cross_entropy_forward"]
