"""A program that asks for precision gets it, fused or not, and `explain` says so."""

import functools
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops.ops.specs.float64 import f64, rounded
from tests.constants import BF16, F16, F32
from tests.support import assert_normwise, normal, product_dtypes, rounding

pytestmark = pytest.mark.filterwarnings("ignore:autocast runs none")
X, W = normal(0, (64, 64), F32), normal(1, (64, 64), F32)
LEVELS = ["OD", "O1", "O2"]


@pytest.fixture(params=[False, True], ids=["unfused", "fused"])
def cast(request):
    with jaxops.config(implementation="xla"):  # So that every product shows in the lowered program.
        yield functools.partial(jaxops.autocast, policy="c=bf16", fuse=request.param)


def reasons(fn, *arguments):
    rows = jaxops.explain(fn)(*arguments).rows
    return [row.why for row in rows if row.op in ("dot_general", "conv_general_dilated", "linear_forward")]


def highest_by_default(x, w):
    with jax.default_matmul_precision("highest"):
        return x @ w


def through_a_rule(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return wrapped


CALLS = {"plain": lambda fn: fn, "jit": jax.jit, "checkpoint": jax.checkpoint, "custom_jvp": through_a_rule}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "outer",
    [
        functools.partial(jnp.einsum, "i,j->ij"),
        lambda positions, frequencies: positions[:, None] @ frequencies[None],
        lambda positions, frequencies: (frequencies[None, :, None] @ positions[None, None])[0].T,
    ],
)
def test_rotary_positions(cast, outer, level):
    inputs = jnp.arange(4096.0), jnp.logspace(0, -4, 32)
    fn = cast(outer, level=level)
    np.testing.assert_array_equal(rounding(fn)(*inputs), outer(*inputs))
    assert reasons(fn, *inputs) == ["an outer product stays in its dtype"]
    if level != "O2":
        cosines = rounding(cast(lambda *inputs: jnp.cos(outer(*inputs)), level=level))(*inputs)
        np.testing.assert_allclose(cosines, np.cos(f64(outer(*inputs))), atol=1e-6)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "fn",
    [
        functools.partial(jnp.matmul, precision="highest"),
        functools.partial(jnp.matmul, precision=("default", "float32")),
        highest_by_default,
        lambda x, w: lax.conv(x[..., None], w.T[..., None], (1,), "VALID", precision="highest")[..., 0],
        functools.partial(jaxops.linear, precision="highest"),
    ],
)
def test_the_highest_precision_forward_and_backward(cast, fn, level):
    fn = cast(fn, level=level)
    np.testing.assert_allclose(rounding(fn)(X, W), f64(X) @ f64(W), atol=1e-4, rtol=0)
    assert reasons(fn, X, W) == ["it asks for the highest precision"]
    assert set(product_dtypes(jax.grad(lambda x, w: fn(x, w).sum(), (0, 1)), X, W)) == {"f32"}


def test_high_precision_is_no_request(cast):
    fn = cast(functools.partial(jnp.matmul, precision="high"))
    assert product_dtypes(fn, X, W) == ["bf16"] * 2 and reasons(fn, X, W) == [""]


@each_call
@pytest.mark.parametrize("level", ["OD", "O1"])
def test_a_widened_operand_keeps_the_product_in_float32(cast, call, level):
    def fn(x, w):
        return call(jnp.matmul)(call(lambda x: x.astype(F32).T)(x).reshape(64, 64), w)

    x, fn = X.astype(BF16), cast(fn, level=level)
    np.testing.assert_allclose(rounding(fn)(x, W), f64(x).T @ f64(W), atol=1e-4, rtol=0)
    assert reasons(fn, x, W) == ["an operand was just widened to float32"]


@each_call
def test_two_widened_operands_are_multiplied_as_stored_into_float32(cast, call):
    x, w = X.astype(BF16), W.astype(BF16)
    fn = cast(lambda x, w: call(jnp.matmul)(x.astype(F32), w.astype(F32).T))
    np.testing.assert_allclose(rounding(fn)(x, w), f64(x) @ f64(w).T, atol=1e-4, rtol=0)
    assert product_dtypes(fn, x, w) == ["bf16"] * 2 and "both operands" in reasons(fn, x, w)[0]
    assert product_dtypes(fn, x.astype(F16), w.astype(F16)) == ["f32"] * 2


STORED = {
    "directly": lambda x, w: jnp.sin(x) @ w[0].astype(F32).T,
    "closed over": lambda x, w: jnp.sin(x) @ jnp.asarray(np.ones((64, 64), BF16)).astype(F32),
    "in a jit": jax.jit(lambda x, w: jnp.sin(x) @ w[1].astype(F32)),
    "stacked in a scan": lambda x, w: lax.scan(lambda h, w: (h @ w.astype(F32), None), x, w)[0],
    "shared by a loop": lambda x, w: lax.while_loop(lambda h: h[0, 0] < 0, lambda h: h @ w[0].astype(F32), x),
    "in a branch": lambda x, w: lax.cond(x[0, 0] > 0, lambda: jnp.sin(x) @ w[0].astype(F32), lambda: x),
}


@pytest.mark.parametrize("place", STORED)
def test_a_stored_weight_that_is_widened_asks_for_nothing(cast, place):
    assert product_dtypes(cast(STORED[place]), X, jnp.stack([W, W]).astype(BF16)) == ["bf16"] * 2


def test_a_carried_value_that_is_widened_is_no_stored_weight(cast):
    def fn(x, w):
        return lax.scan(lambda h, _: ((h.astype(F32) @ jnp.sin(w)).astype(BF16), None), x, length=2)[0]

    assert product_dtypes(cast(fn), X.astype(BF16), W) == ["f32"] * 2


def test_a_linen_model_with_bfloat16_kernels_and_float32_activations(cast):
    model = nn.Sequential(
        [nn.LayerNorm(), nn.Dense(16, param_dtype=BF16), nn.relu, nn.Dense(8, param_dtype=BF16)]
    )
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    assert set(product_dtypes(jax.grad(cast(lambda params: model.apply(params, X).sum())), params)) == {
        "bf16"
    }


def test_casts_that_are_not_the_users_ask_for_nothing(cast):
    nested = cast(lambda x, w: jaxops.autocast(jnp.matmul, "c=bf16")(x, w) @ w)
    inside = cast(jax.grad(lambda x, w: (x @ w).astype(BF16).sum(), (0, 1)))
    assert {*product_dtypes(nested, X, W), *product_dtypes(inside, X, W)} == {"bf16"}


SELECTIONS = {
    "top_k of softmax": lambda z: lax.top_k(jax.nn.softmax(z), 1)[1][:, 0],
    "argmax": lambda z: jnp.argmax(jax.nn.sigmoid(z / 64) + 1, -1),
    "argmin, transposed": lambda z: jnp.argmin(-z.T, 0),
    "argsort": lambda z: jnp.argsort(-z)[:, 0],
    "a maximum": lambda z: ((z == z.max(-1, keepdims=True)) * jnp.arange(8)).sum(-1),
}


@pytest.mark.parametrize("level", ["OD", "O1"])
@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("call", [CALLS[name] for name in ("plain", "jit", "checkpoint")])
def test_a_router_picks_the_right_expert(cast, call, select, level):
    x, w = jnp.ones((8, 64)), jnp.ones((64, 8)).at[0, 5].set(1.125)
    fn = cast(lambda x, w: call(select)(call(jnp.matmul)(x, w)), level=level)
    assert rounding(fn)(x, w).tolist() == [5] * 8
    # On a CPU, older versions of JAX need some rounded operands to be widened again.
    assert product_dtypes(fn, x, w, platform="tpu") == ["bf16"] * 2
    assert reasons(fn, x, w)[0].startswith("a router")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jax.nn.softmax(
            x @ jnp.tile(w, 2)
        ),  # Over more than it sums, as attention and logits are.
        lambda x, w: jnp.argmax((x @ w).sum(0)),
        lambda x, w: jnp.argmax(x @ w @ jnp.tile(w, 2)),
    ],
)
def test_what_is_no_router(cast, fn):
    assert set(reasons(cast(fn), X, W)) == {""}


def test_one_jitted_layer_is_a_router_in_one_place_only(cast):
    layer = jax.jit(lambda x, w: x @ w)
    fn = cast(lambda x, w: jax.nn.softmax(layer(layer(x, w) / 8, w)))
    assert sorted(why[:8] for why in reasons(fn, X, W)) == ["", "a router"]


REQUESTS = {
    "outer": lambda x, w: x[:, :1] @ w[:1],
    "highest": highest_by_default,
    "widened": lambda x, w: x.astype(BF16).astype(F32) @ w,
    "our op": functools.partial(jaxops.linear, precision="highest"),
}


@pytest.mark.parametrize("request_", REQUESTS)
def test_it_warns_if_no_product_is_left_and_low_overrides(cast, request_):
    fn = REQUESTS[request_]
    with pytest.warns(RuntimeWarning, match="none of this function's matmuls in bfloat16: .*low=") as caught:
        jax.eval_shape(cast(fn), X, W)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(cast(lambda x, w: fn(x, w) + x @ w), X, W)
        jax.eval_shape(cast(jnp.sin), X)
        assert product_dtypes(cast(fn, low=["matmul"]), X, W) == ["bf16"] * 2


def test_o2_rounds_widened_operands_and_routers(cast):
    fn = cast(lambda x, w: jax.nn.softmax(x.astype(F32) @ w), level="O2")
    assert reasons(fn, X.astype(BF16), W) == [""]


def head(x, w):
    return x @ w  # The line of the head.


def scoped(x, w):
    with jax.named_scope("body"):
        x = jax.jit(head)(x, w / 8)
    with jax.named_scope("tail"), jax.named_scope("logits"):
        return jax.jit(head)(x, w)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("pattern", ["tail", " logits\n", "^tail/log", re.compile("TAIL", re.IGNORECASE)])
def test_full_scopes_leaves_a_named_region_in_float32(cast, pattern, level):
    fn = cast(scoped, level=level, low=["matmul"], full_scopes=[pattern])
    assert sorted(product_dtypes(fn, X, W)) == ["bf16", "bf16", "f32", "f32"]
    assert sorted(reasons(fn, X, W)) == ["", "it is in full_scopes"]
    body = rounding(cast(head, level=level, low=["matmul"]))(X, W / 8)
    assert_normwise(rounding(fn)(X, W), f64(body) @ f64(W))


@each_call
def test_full_scopes_by_line_forward_and_backward(cast, call):
    line = f"test_requests.py:{head.__code__.co_firstlineno + 1}$"
    fn = cast(lambda x, w: lax.scan(lambda h, _: (call(head)(h, w), None), x, length=1)[0], full_scopes=line)
    out, pullback = jax.vjp(fn, X, W)
    assert_normwise(out, f64(X) @ f64(W))
    assert_normwise(pullback(W)[1], f64(X).T @ f64(W))


def test_full_scopes_by_a_flax_modules_name(cast):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(64, use_bias=False, name="head")(nn.Dense(64, use_bias=False)(x))

    params = {"params": {"Dense_0": {"kernel": jnp.eye(64)}, "head": {"kernel": W}}}
    assert_normwise(rounding(cast(Model().apply, full_scopes=["head"]))(params, X), rounded(X, BF16) @ f64(W))


@pytest.mark.parametrize(
    ("full_scopes", "error", "message"),
    [
        (
            ["tail", "tale"],
            ValueError,
            "full_scopes='tale' matches no op's name stack or file.py:line; .*'body'",
        ),
        (["tail("], ValueError, r"bad regular expression, 'tail\('"),
        ([3], TypeError, "got 3"),
        (None, TypeError, "got None"),
        ([" "], ValueError, "would match everything; got ' '"),
    ],
)
@pytest.mark.parametrize("policy", ["c=bf16", "c=f32"])
def test_bad_full_scopes(cast, full_scopes, error, message, policy):
    with pytest.raises(error, match=message):
        cast(scoped, policy=policy, full_scopes=full_scopes)(X, W)


@pytest.mark.parametrize("name", ["transpose(jvp(layer))", "transpose", "my_jaxops_full_precision_notes"])
def test_a_scopes_name_changes_nothing(cast, name):
    def named(name):
        fn = cast(jax.named_call(lambda x, w: jnp.tanh(x @ w) @ w, name=name))
        return jax.jit(jax.grad(lambda x, w: fn(x, w).sum())).lower(X, W).as_text()

    assert named(name) == named("layer")
