"""Meshes that are partly manual, and weights whose gradients are left unsummed."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import assert_normwise, compiled_text, normal

X, W = normal(0, (8, 16), BF16).astype(F32), normal(1, (16, 64), BF16, 0.3).astype(F32)


def plain(x, w):
    return jax.nn.gelu(x @ w, approximate=False)


def gated(x, w):
    return jax.nn.silu(x @ w) * (-x @ w)


linear = functools.partial(jaxops.linear, activation="gelu")
# Ours, its twin in plain JAX, and the dtype whose bound holds.
LAYERS = {
    "linear": (linear, plain, F32),
    "swiglu": (lambda x, w: jaxops.swiglu(x @ w, -x @ w), gated, F32),
    "autocast": (jaxops.autocast(plain, "c=bf16"), plain, BF16),
    "fused": (jaxops.autocast(plain, "c=bf16", fuse=True), plain, BF16),
}
each_layer = pytest.mark.parametrize(("ours", "twin", "dtype"), LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True, params=["xla", "ffi"])
def explicit_mesh(request):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))), jaxops.config(implementation=request.param):
        yield


def gradients(fn):
    return jax.jit(jax.grad(lambda x, w: fn(x, w).sum(), (0, 1)))


def assert_as_plain_jax(got, wanted, dtype):
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    for ours, exact in zip(got, wanted, strict=True):
        assert_normwise(np.asarray(jax.reshard(ours, P())), f64(jax.reshard(exact, P())), dtype)


@each_layer
def test_inside_a_shard_map_over_only_some_axes(ours, twin, dtype):
    by_rows = functools.partial(
        jax.shard_map, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    inputs = jax.device_put((X, W), (P("data"), P(None, "model")))
    assert_as_plain_jax(gradients(by_rows(ours))(*inputs), gradients(by_rows(twin))(*inputs), dtype)


@each_layer
def test_a_reduced_weight_has_an_unreduced_gradient(ours, twin, dtype):
    inputs = jax.device_put((X, W), (P("data"), P(None, None, reduced={"data"})))
    assert_as_plain_jax(gradients(ours)(*inputs), gradients(twin)(*inputs), dtype)
    assert "all-reduce" not in compiled_text(gradients(ours), *inputs)
