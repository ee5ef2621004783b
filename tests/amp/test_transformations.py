"""Autocast inside, outside and through JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

from jaxops import autocast
from tests.constants import BF16, F32
from tests.support import assert_tracks_float32, compiled_text, normal, product_dtypes, run_python

X, W = normal(0, (4, 8), F32), normal(1, (8, 8), F32, 0.3)
MESH = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
levels = pytest.mark.parametrize("level", ["OD", "O1", "O2"])


def layer(w, x):
    return jax.nn.silu(x @ w + w[0])


@jax.custom_vjp
def with_vjp(w, x):
    return x @ w


# Doubled, so that a dropped rule shows.
with_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, g: (2 * (saved[1].T @ g), g @ saved[0].T))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_jvp(gain, w, x, index):
    return x @ w, index + 1


@with_jvp.defjvp
def _(gain, primals, tangents):
    (w, x, index), (dw, dx, _) = primals, tangents
    return with_jvp(gain, *primals), (gain * (x @ dw) + dx @ w, np.zeros(index.shape, jax.dtypes.float0))


BODIES = {
    "jit": jax.jit(layer),
    "vmap": jax.vmap(layer, (None, 0)),
    "scan": lambda w, x: lax.scan(lambda h, _: (layer(w, h), h @ w), x @ w, length=3)[1],
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: layer(w, x), lambda: x),
    "remat": jax.checkpoint(layer),
    "remat with a policy": jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable),
    "shard_map": jax.shard_map(layer, mesh=MESH, in_specs=(P(), P("data")), out_specs=P("data")),
    "custom_vjp": lambda w, x: with_vjp(w, layer(w, x)),
    "custom_jvp": lambda w, x: with_jvp(2, w, layer(w, x), jnp.arange(2))[0],
    "nested": lambda w, x: lax.scan(
        jax.checkpoint(lambda h, _: (with_vjp(w, jax.jit(layer)(w, h)), None)), x, length=2
    )[0],
}


@levels
@pytest.mark.parametrize("body", BODIES)
def test_through(body, level):
    def loss(w, x):
        return jnp.square(BODIES[body](w, x)).mean()

    cast = functools.partial(autocast, policy="c=bf16", level=level)
    differentiate = functools.partial(jax.value_and_grad, argnums=(0, 1))
    expected = jax.jit(differentiate(loss))(W, X)
    for step in (differentiate(cast(loss)), cast(differentiate(loss))):
        assert set(product_dtypes(step, W, X)) == {"bf16"}
        assert_tracks_float32(jax.jit(step)(W, X), expected)


@pytest.mark.parametrize("body", BODIES)
def test_outside_jit(body):
    def loss(w):
        return jnp.square(BODIES[body](w, X)).mean()

    assert_tracks_float32(jax.value_and_grad(autocast(loss, "c=bf16"))(W), jax.value_and_grad(loss)(W))


def test_while_loop():
    def fn(w, x):
        return lax.while_loop(
            lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] @ w), (0, x @ w)
        )

    assert set(product_dtypes(autocast(fn, "c=bf16"), W, X)) == {"bf16"}
    assert_tracks_float32(autocast(fn, "c=bf16")(W, X)[1:], fn(W, X)[1:])


# With a column of zeros: a product that sums over one element would stay in float32.
COLUMN = jnp.array([[256.0, 0], [1, 0], [1, 0], [1, 0]]).reshape(4, 1, 2)
SHARING = {
    "a loop": lambda cast: cast(lambda w: lax.scan(lambda _, x: (None, x @ w), None, COLUMN)[1]),
    "an unrolled loop": lambda cast: cast(lambda w: jnp.stack([x @ w for x in COLUMN])),
    "vmap inside": lambda cast: cast(lambda w: jax.vmap(lambda x: x @ w)(COLUMN)),
    "vmap outside": lambda cast: lambda w: jax.vmap(cast(jnp.matmul), (0, None))(COLUMN, w),
    "devices inside": lambda cast: (
        lambda w: cast(jax.shard_map(jnp.matmul, mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data")))(
            COLUMN, w
        )
    ),
    "devices outside": lambda cast: (
        lambda w: jax.shard_map(cast(jnp.matmul), mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data"))(
            COLUMN, w
        )
    ),
    "a custom rule": lambda cast: cast(lambda w: with_vjp(w, COLUMN[:, 0]) / 2),
}


@levels
@pytest.mark.parametrize("sharing", SHARING)
def test_a_shared_float32_weight_has_its_gradient_summed_in_float32(sharing, level):
    fn = SHARING[sharing](functools.partial(autocast, policy="c=bf16", level=level))
    assert jax.jit(jax.grad(lambda w: fn(w).sum()))(jnp.ones((2, 1)))[0].item() == 259


def test_grad_inside_does_not_round_a_weights_gradient():
    assert autocast(jax.grad(lambda w: (COLUMN @ w).sum()), "c=bf16")(jnp.ones((2, 1)))[0].item() == 259


def test_grad_inside_of_a_scan_under_a_checkpoint():
    """JAX 0.10 moves what doesn't change in the loop into a `closed_call`."""

    @jax.grad
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    def gradient(w, x):
        return lax.scan(lambda carry, _: (jnp.tanh(carry @ (w @ w)), None), x, length=3)[0].sum()

    assert set(product_dtypes(autocast(gradient, "c=bf16"), W, X, platform="tpu")) == {"bf16"}
    assert_tracks_float32([jax.jit(autocast(gradient, "c=bf16"))(W, X)], [jax.jit(gradient)(W, X)])


def test_vmap_outside_makes_no_gradient_per_example():
    loss = lambda w, x: jax.vmap(autocast(layer, "c=bf16"), (None, 0))(w, x).sum()  # noqa: E731
    assert "[4,8,8]" not in compiled_text(jax.grad(loss), W, X)


def test_per_example_gradients_forward_mode_and_hessians():
    def loss(w, x):
        return layer(w, x).sum()

    for transform in (lambda f: jax.vmap(jax.grad(f), (None, 0)), jax.jacfwd, jax.hessian):
        assert_tracks_float32([jax.jit(transform(autocast(loss, "c=bf16")))(W, X)], [transform(loss)(W, X)])


def test_a_scan_whose_half_carry_meets_float32_weights_keeps_one_dtype():
    def fn(w, x):
        return lax.scan(lambda h, _: (h @ w + w[0], None), x @ w, length=2)[0], lax.scan(
            lambda h, _: ((h @ w).astype(BF16), None), x.astype(BF16), length=2
        )[0]

    assert_tracks_float32(autocast(fn, "c=bf16")(W, X), fn(W, X))


def test_a_checkpoint_policy_still_sees_the_products():
    def count(policy):
        loss = autocast(lambda w, x: jax.checkpoint(layer, policy=policy)(w, x).sum(), "c=bf16")
        return len(product_dtypes(jax.value_and_grad(loss), W, X)) // 2

    assert (count(None), count(jax.checkpoint_policies.dots_saveable)) == (3, 2)


@levels
def test_an_explicit_mesh(level):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        inputs = jax.device_put((W, X), (P(None, "model"), P("data")))
        loss = lambda w, x: layer(w, x).mean()  # noqa: E731
        step = jax.jit(jax.value_and_grad(autocast(loss, "c=bf16", level=level), (0, 1)))
        assert set(product_dtypes(step, *inputs)) == {"bf16"}
        assert_tracks_float32(step(*inputs), jax.value_and_grad(loss, (0, 1))(*inputs))


def test_an_inner_autocast_keeps_its_own_dtype():
    fn = autocast(lambda w, x: autocast(jnp.matmul, "c=f16")(x, w) @ w, "c=bf16")
    assert sorted(product_dtypes(fn, W, X)) == ["bf16", "bf16", "f16", "f16"]


def test_jaxs_experimental_call_primitives():
    flags = [
        name for name in ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3") if name in jax.config.values
    ]
    code = """
import jax, jaxops
from tests.amp.test_transformations import *
for body in ("remat", "custom_vjp", "custom_jvp"):
    loss = jaxops.autocast(lambda w, x: BODIES[body](w, x).sum(), "c=bf16")
    print(*set(product_dtypes(jax.grad(loss), W, X)))
"""
    result = run_python("-c", code, JAX_NUM_CPU_DEVICES="4", **{flag.upper(): "1" for flag in flags})
    assert result.returncode == 0, result.stderr
    # Older versions apply the flags when a function is decorated, long before autocast sees it.
    if jax.__version_info__ >= (0, 12, 1) or "autocast can't see into" not in result.stderr:
        assert result.stdout.split() == ["bf16"] * 3
