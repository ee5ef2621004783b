"""`batch_norm` and `group_norm`, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops.ops.group_norm import oracle
from jaxops.ops.norm.spec import bound_of
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, normal, with_gradients

only_kernels = pytest.mark.parametrize("implementation", ["xla", "ffi"])


def operands(shape, dtype, shift=0):
    x, residual, dout = (normal(seed, shape, dtype) for seed in range(3))
    return x + shift, normal(3, shape[-1:], F32), normal(4, shape[-1:], F32), residual, dout


@only_kernels
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("groups", [1, 7, 35, "batch"])
def test_results_are_rounded_once_far_from_zero(implementation, dtype, activation, groups):
    options = {"activation": activation, "epsilon": 1e-5}

    def norm(x, scale, bias, residual):
        given = options | {"residual": residual, "implementation": implementation}
        if groups == "batch":
            return jaxops.batch_norm(x, scale, bias, **given)[0]
        return jaxops.group_norm(x, scale, bias, groups=groups, **given)

    inputs = operands((3, 9, 11, 35), dtype, 1000 if dtype == F32 else 20)
    results = jax.jit(functools.partial(with_gradients, norm))(*inputs)
    if groups == "batch":
        inputs, results = ([x[None] if x.ndim > 1 else x for x in each] for each in (inputs, results))
    exact, sizes = oracle.group_norm(*inputs, 35 if groups == "batch" else groups, **options)
    for name, got in zip(exact, results, strict=True):
        bound_of(exact[name], sizes[name], got.shape, got.dtype)(np.asarray(got))


def with_statistics(x, **options):
    out, mean, variance = jaxops.batch_norm(x, **options)
    return jnp.sin(out), mean, variance


def plain(x):
    mean, variance = x.mean((0, 1)), x.var((0, 1))
    return jnp.sin((x - mean) / jnp.sqrt(variance + 1e-5)), mean, variance


def on_shards(x):
    inner = functools.partial(with_statistics, axis_name="data")
    return jax.shard_map(inner, in_specs=P("data"), out_specs=(P("data"), P(), P()))(x)


def stepped(fn, x):
    results, pullback = jax.vjp(fn, x)
    return *results, *pullback(jax.tree.map(jnp.cos, results))


@pytest.mark.parametrize(
    ("fn", "kind", "spec"),
    [
        (with_statistics, AxisType.Auto, P()),
        (with_statistics, AxisType.Auto, P("data")),
        (with_statistics, AxisType.Explicit, P("data")),
        (with_statistics, AxisType.Explicit, P(None, None, "data")),
        (on_shards, AxisType.Explicit, P("data")),
    ],
)
def test_the_statistics_are_of_the_whole_batch_and_have_gradients(fn, kind, spec):
    x = normal(0, (8, 70, 16), F32) + jnp.arange(8)[:, None, None]
    wanted = jax.jit(functools.partial(stepped, plain))(x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        results = jax.jit(functools.partial(stepped, fn))(jax.device_put(x, spec))
    for got, exact in zip(results, wanted, strict=True):
        assert_normwise(got, f64(exact))


def test_bad_arguments():
    x = jnp.ones((2, 5, 6))
    with pytest.raises(ValueError, match="divides the 6 channels; got 4"):
        jaxops.group_norm(x, groups=4)
    with pytest.raises(ValueError, match=r"scale must have .*got \(5,\)"):
        jaxops.batch_norm(x, jnp.ones(5))
    with pytest.raises(ValueError, match=r"got \(6,\)"):
        jaxops.batch_norm(x[0, 0])
