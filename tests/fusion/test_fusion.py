"""Fusion together with autocast's dtypes, JAX's transformations and sharding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import relu, silu
from jax.sharding import AxisType

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, differentiated, fused, fusing, inputs_of, listed
from tests.support import assert_tracks_float32, rounding, saved_for_backward

MLP = ["gated_mlp silu"]


def mlp(x, w, u, d):
    return (silu(x @ w) * (x @ u)) @ d


def block(x, w, u, wt):
    return x + mlp(x, w, u, wt)


def dense(x, w, b):
    return silu(x @ w + b)


def calls(fn, *arguments):
    """By stage and dtype."""
    rows = jaxops.explain(fn)(*arguments).kernels
    return {
        (row.op, name): n for row in rows for name in ("bfloat16", "float32") if (n := getattr(row, name))
    }


def test_it_is_off_by_default_and_checks_its_flag():
    report = jaxops.explain(jaxops.autocast(mlp, "c=bf16"))(*inputs_of(mlp))
    assert not report.fused and not report.kernels and "fused" not in str(report)
    assert listed(jaxops.gated_mlp, *inputs_of(mlp)) == []
    with pytest.raises(TypeError, match=r"fuse must be True or False.*got 'yes'"):
        jaxops.autocast(mlp, "c=bf16", fuse="yes")


def test_a_fused_mlp_is_the_op():
    def op(*inputs):
        return jaxops.gated_mlp(*inputs, policy="c=bf16")

    def found(*inputs):
        return fusing(mlp)(*inputs).astype(BF16)

    got, wanted = (differentiated(fn, rounding)(*inputs_of(mlp)) for fn in (found, op))
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
def test_a_weights_gradient_is_not_rounded(level):
    loss = fusing(lambda w, b, x: relu(x @ w + b).sum(), level=level)
    inputs = jnp.ones((2, 1)), jnp.zeros(1), jnp.array([[256.0, 0], [1.001, 0]])
    assert listed(loss, *inputs) == ["linear bias relu"]
    assert [f64(g)[0].item() for g in jax.jit(jax.grad(loss, (0, 1)))(*inputs)] == [257, 2]


@pytest.mark.parametrize(
    ("fn", "options", "expected"),
    [
        (lambda one: one @ one + 256 * one[0], {}, 257),  # A float32 bias, or residual, promotes.
        (lambda one: one @ one + 256 * one[0], {"low": ["add"]}, 256),
        (lambda one: relu(one @ one + 256 * one[0]), {}, 257),
        (lambda one: relu(one @ one + 256 * one[0]) @ one, {}, 256),
        (lambda one: relu(one @ one + 256 * one[0]), {"promote": False}, 256),
        (lambda one: relu(one @ one + 256 * one[0]), {"level": "OD"}, 257),
        (lambda one: relu(257 * one) * abs(one), {}, 257),
        (lambda one: relu(257 * one) * abs(one), {"low": ["multiply"]}, 256),
        (lambda one: 257 * one @ one, {"full": ["matmul"]}, 257),
        (lambda one: relu(512 * one @ one) ** 2, {"policy": "c=f16"}, 512**2),
        (lambda one: one @ one + -1e9 * one[0], {"policy": "c=f16"}, -1e9),
        (
            lambda one: jnp.dot(
                jnp.array([[256, 1]], BF16), jnp.ones((2, 1), BF16), preferred_element_type=F32
            ),
            {},
            257,
        ),
    ],
)
def test_the_dtype_of_a_result(fn, options, expected):
    fn, one = fusing(fn, **options), jnp.eye(2)
    assert listed(fn, one) and rounding(fn)(one)[0, 0].item() == expected


@pytest.mark.parametrize(
    ("fn", "options", "expected"),
    [
        (dense, {"full": ["add"]}, ["linear"]),
        (dense, {"full": ["sigmoid"]}, ["linear bias"]),
        (dense, {"low": ["add", "sigmoid"]}, ["linear bias silu"]),
        (dense, {"full": ["matmul"], "low": ["sigmoid"]}, ["linear bias"]),
        (mlp, {"full": ["multiply"]}, ["linear"] * 3),
        (mlp, {"full": ["gated"]}, ["gated silu", *["linear"] * 3]),
        (mlp, {"full": ["matmul"]}, MLP),
    ],
)
def test_a_listed_op_keeps_its_dtype(fn, options, expected):
    assert fused(fn, **options) == expected


def test_a_float32_policy_keeps_each_products_dtype_and_precision():
    def fn(x, w, u, d):
        hidden = silu(jnp.matmul(x, w, precision="highest")) * (x @ u)
        return jnp.matmul(hidden, d, precision="high"), x.astype(BF16) @ w.astype(BF16)

    ours, inputs = fusing(fn, policy="c=f32"), inputs_of(fn)
    with jaxops.config(implementation="xla"):
        text = jax.jit(ours).lower(*inputs).as_text()
    assert listed(ours, *inputs) == [*MLP, "linear"]
    assert re.findall(r"precision = \[(\w+), \w+\] : \(\S+f32", text) == ["HIGHEST", "DEFAULT", "HIGH"]
    assert calls(ours, *inputs)["linear_forward", "bfloat16"] == 1


def test_config_reaches_fused_ops_in_a_jitted_layer():
    fn, inputs = fusing(jax.jit(dense)), inputs_of(dense)
    for name in ("ffi", "xla"):
        with jaxops.config(implementation=name):
            assert [row.implementation for row in jaxops.explain(fn)(*inputs).kernels] == [name]
    with jaxops.config(forward_mode=True):
        assert_same_in_float32(dense, transform=lambda f: jax.jit(lambda *xs: jax.jvp(f, xs, xs)))


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


with_jvp.defjvp(lambda xs, dxs: (with_jvp(*xs), 2 * dxs[0] @ xs[1] + xs[0] @ dxs[1]))

MESH = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
TENSOR_PARALLEL = (P("data"), P(None, "model"), P(None, "model"), P("model"))
# Each wraps `block`, and says how many MLPs that makes.
BODIES = {
    "jit": (jax.jit(block), 1),
    "scan": (lambda x, *ws: lax.scan(lambda h, _: (block(h, *ws), None), x, length=3)[0], 3),
    "checkpoint": (jax.checkpoint(lambda x, *ws: block(block(x, *ws), *ws)), 2),
    "cond": (lambda x, *ws: lax.cond(x.sum() < 1e9, block, lambda x, *_: x, x, *ws), 1),
    "vmap": (jax.vmap(block, (1, None, None, None), 2), 1),
    "shard_map": (
        jax.shard_map(
            lambda x, *ws: lax.psum(mlp(x, *ws), "model"),
            mesh=MESH,
            in_specs=TENSOR_PARALLEL,
            out_specs=P("data"),
        ),
        1,
    ),
    "a custom rule": (lambda x, w, u, wt: with_jvp(block(x, w, u, wt), w), 1),
}


@pytest.mark.parametrize("body", BODIES)
def test_explain_counts_each_fusion_once(body):
    (fn, count), inputs = BODIES[body], inputs_of(block)
    assert listed(fusing(fn), *inputs) == listed(differentiated(fusing(fn)), *inputs) == MLP * count


@pytest.mark.long
@pytest.mark.parametrize("body", BODIES)
def test_through_transformations(body):
    fn, inputs = BODIES[body][0], [0.5 * array for array in inputs_of(block)]
    with jaxops.config(implementation="ffi"):
        assert_tracks_float32(differentiated(fusing(fn))(*inputs), differentiated(fn)(*inputs))


def test_inside_a_while_loop():
    def fn(x, w, u, wt):
        return lax.while_loop(lambda h: h.sum() < 0, lambda h: block(h, w, u, wt), x)

    assert fused(fn) == MLP


def test_a_gradient_inside_autocast_keeps_its_float32_sums():
    step = fusing(jax.grad(lambda w, x: jnp.square(x @ w).sum() / 2))
    w, x = jnp.ones((2, 1)), jnp.array([[[16.0, 0], [1, 0]]])
    assert listed(step, w, x) and jax.jit(step)(w, x)[0].item() == 257


def test_eager_calls_and_effects():
    seen = []

    def fn(x, w, b):
        jax.debug.callback(seen.append, product := x @ w)
        return silu(product + b)

    assert_same_in_float32(fn, transform=lambda f: f)
    jax.effects_barrier()
    assert fused(fn) == ["linear"] and len(seen) == 2


@pytest.mark.parametrize(
    ("policy", "products"),
    [("nothing_saveable", 5), ("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3)],
)
def test_jaxs_checkpoint_policies_see_fused_products(policy, products):
    fn = fusing(jax.checkpoint(mlp, policy=getattr(jax.checkpoint_policies, policy)))
    assert calls(differentiated(fn), *inputs_of(mlp))["linear_forward", "bfloat16"] == products


@pytest.mark.parametrize("policy", ["c=f32", "c=bf16"])
@pytest.mark.parametrize(
    "step",
    [
        lambda x, w, v, b: jnp.tanh(x @ w + b) * (x @ v + b),
        lambda x, w, v, b: silu(x @ w + b) * x,
        lambda x, w, v, b: jax.nn.gelu(x @ w + b) @ v,
        lambda x, w, v, b: jnp.tanh(mlp(x, w, v, w) + b),
    ],
)
def test_under_a_policy_that_saves_products_fusion_saves_no_more(step, policy):
    def scanned(x, *weights):
        body = jax.checkpoint(step, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
        return lax.scan(lambda h, _: (body(h, *weights), None), x, length=3)[0]

    def saved(fuse):
        inputs = [jax.ShapeDtypeStruct(shape, F32) for shape in [(64, 4), (4, 4), (4, 4), (4,)]]
        fn = fusing(scanned, policy=policy, fuse=fuse)
        assert bool(listed(fn, *inputs)) == fuse
        return sum(
            each.size * each.dtype.itemsize for each in saved_for_backward(fn, *inputs) if each.size > 64
        )

    assert saved(True) <= saved(False)


def test_a_shared_bfloat16_weight_is_summed_across_devices_before_rounding():
    layer = jax.shard_map(jnp.matmul, mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data"))
    # Rounding each device's part, 257 and 1, would give 256.
    x = jnp.array([[256, 0], [1, 0], [1, 0], [0, 0]], BF16)
    assert jax.jit(jax.grad(fusing(lambda w: layer(x, w).sum())))(jnp.ones((2, 1), BF16))[0].item() == 258


@pytest.mark.long
def test_results_keep_their_explicit_shardings():
    def fn(x, w, u, wt, b):
        out = jnp.matmul(silu(x @ w + b) * (x @ u), wt, out_sharding=P("data", None, "model"))
        return out, relu(jnp.einsum("btk,kn->nbt", x, w, out_sharding=P(None, "model")))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))), jaxops.config(implementation="ffi"):
        inputs = jax.device_put(inputs_of(fn), [*TENSOR_PARALLEL, P("model")])
        assert listed(fusing(fn), *inputs) == ["gated_mlp bias silu", "linear relu"]
        assert_same_in_float32(fn, *inputs)


@pytest.mark.parametrize("solver", [jnp.linalg.inv, lambda a: jnp.linalg.solve(a, a.T)], ids=["inv", "solve"])
def test_a_solver_is_left_as_it_is(solver):
    a = jnp.array([[2.0, 1, 0], [0, 3, 1], [1, 0, 4]])
    assert (fusing(solver)(a) == solver(a)).all()
