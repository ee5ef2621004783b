"""Programs and values on which a fusion could easily differ from the original."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, fusing, listed
from tests.support import assert_normwise, normal, rounding, with_gradients

X, W, LABELS = normal(0, (16, 8), F32), normal(1, (8, 40), F32), jnp.arange(16)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
in_float32 = functools.partial(fusing, policy="c=f32")

WIDENED = {
    "by a bias": lambda x, w: jax.nn.relu(x[:, None] @ w + jnp.broadcast_to(w[0], (16, 5, 40))).mean(1),
    "by a factor on a loss": lambda x, w: (
        jax.nn.log_softmax(x[:, None] @ w) * jax.nn.one_hot(LABELS[:, None], 40) * jnp.ones((16, 6, 1))
    ).sum(),
    "by a temperature": lambda x, w: cross_entropy(
        x[:, None] @ w / jnp.full((3, 1), 2.0), jnp.tile(LABELS[:, None], 3)
    ).sum(),
    "by a scale on scores": lambda x, w: jax.nn.softmax(x[:1] @ w * jnp.full((3, 1), 0.5)) @ w.T,
}


@pytest.mark.parametrize("fn", WIDENED.values(), ids=WIDENED)
def test_a_broadcast_is_kept(fn):
    assert_same_in_float32(fn, X, W)


GUARDS = {
    "where": lambda total, count: jnp.where(count > 0, total / count, 0),
    "a reciprocal": lambda total, count: jnp.where(count > 0, total * (1 / count), 0),
    "maximum": lambda total, count: total / jnp.maximum(count, 1),
}


@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
@pytest.mark.parametrize("policy", ["c=f32", "c=bf16"])
def test_a_guarded_empty_batch_has_a_loss_and_gradients_of_zero(guard, policy):
    def loss(x, w, labels):
        return guard(jnp.where(labels >= 0, cross_entropy(x @ w, labels), 0).sum(), (labels >= 0).sum())

    fn, labels = fusing(loss, policy=policy), jnp.full(16, -100)
    assert listed(fn, X, W, labels) == ["linear_cross_entropy"]
    assert not any(
        np.any(each) for each in jax.tree.leaves(jax.jit(jax.value_and_grad(fn, (0, 1)))(X, W, labels))
    )


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_counts_only_where_it_is_not_masked(junk):
    def loss(x, w, mask):
        return jnp.where(mask, cross_entropy(x @ w, LABELS) * jnp.ones(16).at[3].set(junk), 0).mean()

    step = jax.jit(jax.value_and_grad(in_float32(loss), 1))
    wanted = jax.value_and_grad(lambda w: jnp.delete(cross_entropy(X @ w, LABELS), 3).sum() / 16)(W)
    for got, exact in zip(step(X, W, LABELS != 3), wanted, strict=True):
        assert_normwise(got, f64(exact))
    assert not np.isfinite(step(X, W, LABELS != 4)[0])


def test_healthy_labels_make_no_nan():
    def loss(x, w):
        return cross_entropy(x @ w, LABELS).mean()

    with jax.debug_nans(True):
        assert_normwise(jax.grad(in_float32(loss))(X, W), f64(jax.grad(loss)(X, W)))


def test_a_soft_cap_brings_back_a_class_whose_bias_is_minus_infinity():
    def loss(x, w):
        return cross_entropy(2 * jnp.tanh((x @ w + jnp.zeros(40).at[20:].set(-np.inf)) / 2), LABELS).mean()

    assert listed(fusing(loss), X, W) == ["linear_cross_entropy bias"]
    assert_same_in_float32(loss, X, W)


@pytest.mark.parametrize("varying", ["labels", "mask", "both"])
@pytest.mark.parametrize("reduce", [jnp.sum, jnp.mean, jnp.sin])
def test_a_loss_of_logits_that_devices_share(varying, reduce):
    def local(x, w, labels, mask):
        return lax.psum(reduce(cross_entropy(x @ w, labels[0]) * mask[0]), "i")

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = P(), P(), *(P("i") if varying in (name, "both") else P() for name in ("labels", "mask"))
    sharded, ids = (
        jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P()),
        jnp.arange(32).reshape(2, 16),
    )
    assert_same_in_float32(lambda x, w: sharded(x, w, ids, ids % 3 > 0), X, W)


@pytest.mark.parametrize("policy", ["c=bf16", "c=f16"])
@pytest.mark.parametrize("is_gated", [False, True], ids=["dense", "gated"])
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.silu, jax.nn.sigmoid], ids=lambda fn: fn.__name__)
def test_a_large_bias_costs_no_accuracy(activation, is_gated, policy):
    """Unfused, only the small product is rounded, and not its sum with the bias."""

    def layer(x, w, bias, down):
        return (activation(x @ w + bias) * (x @ down.T if is_gated else 1)) @ down

    shapes = ((64, 32), 1), ((32, 64), 0.02), ((64,), 0.1), ((64, 32), 1), ((64, 32), 1)
    inputs = [normal(seed, shape, BF16, scale).astype(F32) for seed, (shape, scale) in enumerate(shapes)]
    inputs[2] -= 4.3 if activation is jax.nn.gelu else 8.3
    inputs[4] *= 64  # A loss scale, for float16.

    def error(fuse):
        got, exact = (
            rounding(functools.partial(with_gradients, fn))(*inputs)
            for fn in (fusing(layer, policy=policy, fuse=fuse), layer)
        )
        return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, exact, strict=True))

    # Fused, the slope and the hidden layer's gradient are rounded in its place.
    assert error(fuse=True) <= 2 * error(fuse=False)


@pytest.mark.parametrize(
    "forward",
    [
        lambda fn: jax.jvp(fn, (X,), (X,)),
        lambda fn: jax.jit(lambda x: jax.jvp(fn, (x,), (x,)))(X),
        lambda fn: jax.jacfwd(fn)(X),
        lambda fn: jax.linearize(fn, X)[1](X),
    ],
    ids=["jvp", "jitted", "jacfwd", "linearize"],
)
@pytest.mark.parametrize(
    "fn", [fusing(lambda x: x @ W), lambda x: jaxops.linear(x, W)], ids=["fused", "called"]
)
def test_forward_mode_names_its_setting(fn, forward):
    with pytest.raises(TypeError, match=r"linear.*config\(forward_mode=True\)"):
        forward(fn)
