"""`linear` under vmap, higher derivatives, rematerialisation and sharding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops.ops.activations import oracle as activations_oracle
from jaxops.ops.linear import oracle as linear_oracle
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import assert_normwise, custom_calls, layer_inputs, normal, with_gradients

layer = functools.partial(jaxops.linear, activation="silu")
BOTH_CALLS = ["linear_forward", "linear_backward"]


def check(fn, inputs, **options):
    results = jax.jit(functools.partial(with_gradients, fn))(*inputs)
    for got, exact in zip(results, linear_oracle.linear(*inputs, "silu", **options), strict=True):
        assert_normwise(got, exact)


@pytest.mark.parametrize("transpose_x", [False, True])
def test_vmap_with_shared_weights_is_one_call_each_way(transpose_x):
    inputs = layer_inputs((3, 4, 5), 6, 7, BF16, transpose_x)
    axes = (int(transpose_x), None, None)
    fn = jax.vmap(jax.vmap(functools.partial(layer, transpose_x=transpose_x), axes), axes)
    check(fn, inputs, transpose_x=transpose_x)
    assert custom_calls(functools.partial(with_gradients, fn), *inputs) == BOTH_CALLS


@pytest.mark.parametrize(
    "batched", [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes], ids=str
)
def test_vmap_sums_shared_gradients_before_rounding(implementation, batched):
    cotangent = jnp.array([256, *[1] * 30, 2], BF16).reshape(32, 1)
    shapes = [(1,), (1, 1), (1,)]
    inputs = [
        jnp.ones((32,) * (axis == 0) + shape, BF16) for axis, shape in zip(batched, shapes, strict=True)
    ]
    fn = jax.vmap(functools.partial(jaxops.linear, implementation=implementation), batched)
    for gradient, axis in zip(with_gradients(fn, *inputs, cotangent)[1:], batched, strict=True):
        assert gradient.dtype == BF16
        assert gradient.ravel().tolist() == ([288] if axis is None else cotangent.ravel().tolist())


def test_our_checkpoint_policy_saves_the_products():
    x, w, _, _ = layer_inputs((64,), 64, 64, BF16)

    def forward_calls(policy):
        block = jax.checkpoint(
            lambda w: jnp.sin(layer(jnp.sin(layer(jnp.sin(layer(x, x)), w)), w)).sum(), policy=policy
        )
        rows = jaxops.explain(jax.value_and_grad(block))(w).kernels
        return sum(row.calls for row in rows if row.op == "linear_forward")

    assert (forward_calls(None), forward_calls(jaxops.checkpoint_policies.linear_saveable)) == (6, 3)


def test_scan_and_checkpoint():
    x, _, _, _ = layer_inputs((4,), 5, 5, BF16)
    ws = normal(1, (3, 5, 5), F32)

    def loss(ws, wrap):
        body = wrap(lambda x, w: (layer(x, w, policy="c=bf16"), None))
        return jax.lax.scan(body, x, ws)[0].astype(F32).sum()

    def unrolled(ws):
        return functools.reduce(functools.partial(layer, policy="c=bf16"), ws, x).astype(F32).sum()

    for wrap in (lambda body: body, jax.checkpoint):
        np.testing.assert_array_equal(jax.grad(loss)(ws, wrap), jax.grad(unrolled)(ws))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid", "squared_relu"])
def test_hessian(activation):
    x, w, bias, _ = layer_inputs((4,), 5, 6, F32)
    hessian = jax.hessian(lambda bias: jaxops.linear(x, w, bias, activation=activation).sum())(bias)
    z = f64(x) @ f64(w) + f64(bias)
    above, below = (activations_oracle.activate(activation, z + step)[1] for step in (1e-6, -1e-6))
    assert_normwise(hessian, np.diag((above - below).sum(0) / 2e-6))


def test_forward_mode_needs_its_config_and_rounds_once():
    def fn(w):
        return jaxops.linear(jnp.array([[1, -1]], BF16), w, policy="c=bf16")

    w, tangent = jnp.ones((2, 1)), jnp.array([[1 + 2**-12], [1]])
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(fn, (w,), (tangent,))
    with jaxops.config(forward_mode=True):
        assert jax.jvp(fn, (w,), (tangent,))[1].item() == 2**-12
        check(layer, layer_inputs((4,), 5, 6, BF16))


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("vmapped", [False, True])
def test_explain_agrees_with_the_compiled_program_on_a_mesh(axis_type, vmapped):
    fn = jax.vmap(layer, (0, None, None)) if vmapped else layer
    step = functools.partial(with_gradients, fn)
    with jax.set_mesh(mesh_of(axis_type)):
        specs = (P("data"), P(None, "model"), P("model"), P("data", "model"))
        inputs = jax.device_put(layer_inputs((8,), 12, 16, BF16), specs)
        check(fn, inputs)
        explained = [row.op for row in jaxops.explain(step)(*inputs).kernels if row.implementation == "ffi"]
        assert custom_calls(step, *inputs) == explained == BOTH_CALLS


@pytest.mark.parametrize("w_dtype", [BF16, F32], ids=str)
def test_linear_grad_sums_across_devices_before_it_accumulates(w_dtype):
    def alone(dout, x, w):
        return jaxops.linear_grad(dout, x, w, wrt=("w", "bias"), accumulate=jaxops.LinearGrads(w=2 * w))

    x, w, dout = jnp.array([[256], [1], [1], [0]], BF16), jnp.ones((1, 1), w_dtype), jnp.ones((4, 1), BF16)
    specs = (P("data"), P("data"), P())
    gradients = jax.shard_map(alone, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P())(dout, x, w)
    assert (gradients.w.item(), gradients.bias.item()) == (260, 4)


def test_out_sharding_and_linear_grad_on_an_explicit_mesh():
    x, w, _, dout = layer_inputs((8,), 12, 16, F32)
    expected = linear_oracle.linear(x, w, None, dout)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x, w = jax.device_put((x, w), (P("data", "model"), P("model", "data")))
        out = jaxops.linear(x, w, out_sharding=P(None, "model"))
        gradients = jaxops.linear_grad(dout, x, w)
    assert [array.sharding.spec for array in (out, *gradients[:2])] == [
        P(None, "model"),
        x.sharding.spec,
        w.sharding.spec,
    ]
    for got, exact in zip((out, *gradients), expected, strict=True):
        assert_normwise(got, exact)
