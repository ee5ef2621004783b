"""Convolutions, their norms and max pools, as Linen and Equinox write them."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, differentiated, fusing, listed
from tests.support import assert_same_tree, assert_tracks_float32, custom_calls, normal

KEY, X = jax.random.key(0), normal(0, (4, 8, 8, 16), F32) + 1
NORMS = {
    "batch": ("batch_norm bias", lambda: nn.BatchNorm(False)),
    "group": ("group_norm bias", lambda: nn.GroupNorm(4)),
    "in two passes": ("group_norm bias", lambda: nn.GroupNorm(4, use_fast_variance=False)),
    "bare": ("group_norm", lambda: nn.GroupNorm(4, use_bias=False, use_scale=False)),
    "instance": ("group_norm bias", nn.InstanceNorm),
}


class Block(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        norm, conv = NORMS[self.kind][1], functools.partial(nn.Conv, 16, (3, 3), use_bias=False)
        y = nn.silu(norm()(conv()(nn.gelu(nn.Conv(16, (1, 1))(x)))))
        return nn.max_pool(nn.silu(x + norm()(conv(feature_group_count=16)(y))), (2, 2), (2, 2))


def block(kind):
    """Its function also gives any running statistics."""
    variables = jax.jit(Block(kind).init)(KEY, X)
    params = jax.tree.map(lambda leaf: leaf + normal(1, leaf.shape, F32, 0.1), variables["params"])
    return lambda params, x: Block(kind).apply(
        variables | {"params": params}, x, mutable="batch_stats"
    ), params


@pytest.mark.parametrize("kind", NORMS)
def test_linen(kind):
    fn, params = block(kind)
    convolutions = ["conv_general_dilated"] * 2 + ["conv_general_dilated bias gelu_tanh"]
    assert listed(fusing(fn), params, X) == sorted(
        [*convolutions, *[f"{NORMS[kind][0]} silu"] * 2, "max_pool"]
    )
    assert_same_in_float32(fn, params, X)
    assert_tracks_float32(*(jax.jit(each)(params, X)[:1] for each in (fusing(fn), fn)))


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind, axes):
    fn, params = block(kind)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axes,))):
        assert_same_in_float32(fn, jax.device_put(params, P()), jax.device_put(X, P("data")))


def in_equinox(mode):
    class Net(eqx.Module):
        conv: eqx.Module
        norm: eqx.Module

        def __call__(self, x, state):
            y, state = self.norm(self.conv(x), state)
            return jax.nn.relu(y + x), state

    model = Net(
        eqx.nn.Conv2d(16, 16, 3, padding=1, use_bias=False, key=KEY), eqx.nn.BatchNorm(16, "b", mode=mode)
    )
    state, (params, static) = eqx.nn.State(model), eqx.partition(model, eqx.is_inexact_array)

    def fn(params, x):
        y, new = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="b")(x, state)
        return y, list(filter(eqx.is_inexact_array, jax.tree.leaves(new)))

    return fn, params, X.transpose(0, 3, 1, 2)


def test_equinox_with_its_running_statistics():
    fn, *inputs = in_equinox("batch")
    assert listed(fusing(fn), *inputs) == ["batch_norm bias relu", "conv_general_dilated"]
    assert_same_in_float32(fn, *inputs)


def test_equinox_normalising_by_running_statistics_keeps_its_meaning():
    assert_same_in_float32(*in_equinox("ema"))


LOOKALIKES = {
    "another mean": lambda x: (x - x.mean((0, 1), keepdims=True)) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5),
    "a mean of variances": lambda x: (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((1, 2)).mean(0) + 1e-5),
    "a detached mean": lambda x: (x - lax.stop_gradient(x.mean((0, 1, 2)))) * lax.rsqrt(x.var((0, 1, 2)) + 1),
    "unbiased": lambda x: (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2), ddof=1) + 1e-5),
    "a scale for each row": lambda x: jax.nn.standardize(x, (0, 1, 2)) * x[0, 0, :, :1],
    "a scale for each example": lambda x: jax.nn.standardize(x, (1, 2)) * x[:, :1, :1],
    "channels first": lambda x: jax.nn.standardize(x, (0, 2, 3)) * x[0, :, :1, :1],
    "added to itself": lambda x: jax.nn.relu((y := jax.nn.standardize(x, (0, 1, 2))) + y),
    "a bias for each column": lambda x: (
        nn.Conv(8, (1, 1)).apply(
            {"params": {"kernel": x[:1, :1, 0, :, None].repeat(8, -1), "bias": x[0, 0, 0, :8]}}, x
        )
        + x[0, 0, :, :1]
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_meaning(name):
    assert_same_in_float32(lambda x: LOOKALIKES[name](x) * x[::-1, ..., :1], X)


POOLS = [
    ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    ((1, 1, 2, 3), (1, 1, 2, 1), "VALID"),
    ((1, 2, 1, 2), (1, 3, 1, 2), [(0, 0), (3, 1), (0, 0), (0, 1)]),
    ((2, 2, 2, 2), (1, 1, 1, 1), "SAME"),
]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("window", "strides", "padding"), POOLS)
def test_a_max_pool_breaks_ties_as_jax_does(window, strides, padding, dtype):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    def step(fn, x):
        out, pullback = jax.vjp(fn, x)
        return out, pullback((jnp.arange(out.size) % 7).reshape(out.shape).astype(dtype))

    x = jnp.round(normal(0, (2, 7, 9, 70), dtype)).at[0, :3].set(-np.inf) + 0.5
    ours = fusing(pool, policy="f32")
    assert_same_tree(*(jax.jit(functools.partial(step, each))(x) for each in (ours, pool)))
    assert custom_calls(differentiated(ours), x) == ["max_pool_backward"] * (window[0] == 1)


@pytest.mark.parametrize("name", ["batch_norm", "conv_general_dilated", "max_pool"])
def test_an_op_that_is_listed_in_full_is_not_fused(name):
    fn, params = block("batch")
    kinds = {each.split()[0] for each in listed(fusing(fn, full=[name]), params, X)}
    assert kinds == {"batch_norm", "conv_general_dilated", "max_pool"} - {name}


def test_forward_mode_and_second_derivatives_without_fusion():
    def loss(w):
        return jnp.tanh(lax.conv_general_dilated(X[:, :4], w, (2, 1), "SAME")).sum()

    def derivatives(fn):
        return jax.jit(lambda w: jax.jvp(jax.grad(fn), (w,), (w,)))

    w = normal(1, (5, 4, 3, 3), F32, 0.1)
    assert_tracks_float32(derivatives(jaxops.autocast(loss, "c=bf16"))(w), derivatives(loss)(w))
