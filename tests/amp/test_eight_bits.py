"""Which matmuls `autocast(..., quantize=...)` takes, and what `explain` and `diagnose` say."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops import Recipe
from jaxops.ops.specs.float64 import f64
from tests.constants import F32
from tests.support import example, normal

pytestmark = pytest.mark.filterwarnings("ignore:this device has no unit")
llama = example("llama")
fusing = pytest.mark.parametrize("fuse", [False, True])
ANY_SIZE = Recipe("int8", "int8", "int8", least_side=0)


def error(got, exact):
    ours, theirs = (
        np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(each)]) for each in (got, exact)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def verdicts(fn, *inputs, policy="c=bf16", quantize=ANY_SIZE, **options):
    """How many matmuls of the forward are in 8 bits, and the reasons for the others."""
    rows = jaxops.explain(jaxops.autocast(fn, policy, quantize=quantize, **options))(*inputs).rows
    reasons = {found for row in rows for found in re.findall("not in 8 bits: ([^;]*)", row.why)}
    return sum(row.other for row in rows if row.op == "quantized_linear_forward"), reasons


@fusing
@pytest.mark.parametrize("policy", ["c=bf16", "c=f16", "f32"])
@pytest.mark.parametrize(("name", "bound"), [("int8", 0.04), ("fp8", 0.2)])
def test_a_llama_has_its_dense_layers_quantised(name, bound, policy, fuse):
    config = llama.Config(300, 64, 128, 2, 4, 2, 16)
    loss, recipe = functools.partial(llama.loss, config), Recipe(name, name, name, least_side=0)
    inputs = llama.init(config, jax.random.key(0)), jax.random.randint(jax.random.key(1), (2, 33), 0, 300)
    count, reasons = verdicts(loss, *inputs, policy=policy, quantize=recipe, fuse=fuse)
    assert count == 14 and any("head" in each for each in reasons) and len(reasons) == 2
    got = jax.jit(jax.grad(jaxops.autocast(loss, policy, quantize=recipe, fuse=fuse)))(*inputs)
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {F32}
    assert 0.005 < error(got, jax.jit(jax.grad(loss))(*inputs)) < bound


@jax.custom_vjp
def with_own_rule(x, w):
    return x @ w


with_own_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def in_scope(x, w):
    with jax.named_scope("fragile"):
        return x @ w


SPARED = {
    "precision": (lambda x, w: jnp.matmul(x, w, precision="highest"), {}),
    "router": (lambda x, w: lax.top_k(x @ w[:, :8], 2)[0], {}),
    "softmax reads": (lambda x, w: jax.nn.log_softmax(x @ jnp.tile(w, 2)), {}),
    "no dense layer": (lambda x, w: x.reshape(2, 8, 32) @ w.reshape(2, 32, 16), {}),
    "neither operand": (lambda x, w: jnp.einsum("ik,jk->ij", x, x), {}),
    "half_scopes": (in_scope, {"half_scopes": ["fragile"]}),
    "listed in full": (jnp.matmul, {"full": ["matmul"]}),
    "too small": (jnp.matmul, {"quantize": "int8"}),
    "autocast inside": (jaxops.autocast(jnp.matmul, "c=bf16"), {}),
    "rule of its own": (with_own_rule, {}),
    "put it outside": (jax.grad(lambda x, w: jnp.tanh(x @ w).sum(), 1), {}),
}


@fusing
@pytest.mark.filterwarnings("ignore:autocast runs none")
@pytest.mark.parametrize("reason", SPARED)
def test_explain_says_why_a_matmul_is_spared(reason, fuse):
    fn, options = SPARED[reason]
    count, reasons = verdicts(fn, jnp.ones((16, 32)), jnp.ones((32, 32)), fuse=fuse, **options)
    assert count == 0 and [reason in each for each in reasons] == [True]


@fusing
def test_a_head_whose_logits_are_returned_is_spared_and_a_last_block_is_not(fuse):
    x, up, down = jnp.ones((16, 32)), jnp.ones((32, 64)), jnp.ones((64, 32))
    assert verdicts(lambda x, up, down: jnp.tanh(x @ up) @ down, x, up, down, fuse=fuse) == (2, set())
    assert verdicts(lambda x, up, down: jnp.tanh(x @ up) @ down @ up, x, up, down, fuse=fuse)[0] == 2


HEADS = {
    "with an adapter": lambda h, head: h @ head + h @ head[:, :4] @ head[:4],
    "with a value": lambda h, head: (h @ head, h @ head[:, :1]),
    "twice": lambda h, head: (h @ head, jax.jit(jnp.matmul)(2 * h, head)),
    "padded": lambda h, head: sum(jax.nn.logsumexp((z @ head)[:, :90], -1) for z in (h, 2 * h)),
}


@fusing
@pytest.mark.parametrize("kind", HEADS)
def test_every_head_is_spared(kind, fuse):
    def model(x, w, head):
        return HEADS[kind](jnp.tanh(x @ w), head)

    inputs, recipe = (
        (jnp.ones((16, 32)), jnp.ones((32, 32)), jnp.ones((32, 96))),
        Recipe(*["int8"] * 3, least_side=8),
    )
    assert verdicts(model, *inputs, fuse=fuse, quantize=recipe)[0] == 1


def test_the_default_sizes():
    def count(quantize, m, k, n):
        return verdicts(
            jnp.matmul, *(jax.ShapeDtypeStruct(shape, F32) for shape in ((m, k), (k, n))), quantize=quantize
        )[0]

    assert [count("int8", 2048, 576, 192), count("int8", 8, 4096, 4096), count("int8", 4096, 4096, 16)] == [
        1,
        0,
        0,
    ]
    assert [count("fp8", 2048, 4096, 1024), count("fp8", 2048, 576, 1536)] == [1, 0]


@fusing
@pytest.mark.parametrize(
    ("spec", "x", "w"),
    [
        ("btd,dhk->bthk", (2, 9, 32), (32, 3, 8)),
        ("bthk,hkd->btd", (2, 9, 4, 8), (4, 8, 24)),
        ("dt,nd->nt", (32, 18), (24, 32)),
        ("hbk,kdh->db", (4, 18, 8), (8, 24, 4)),
    ],
)
@pytest.mark.parametrize("is_weight_first", [False, True])
def test_any_spelling_of_a_layer(spec, x, w, is_weight_first, fuse):
    left, right, out = re.split(",|->", spec)

    def loss(x, w):
        x = jnp.tanh(x)
        y = jnp.einsum(f"{right},{left}->{out}", w, x) if is_weight_first else jnp.einsum(spec, x, w)
        return (y * normal(2, y.shape, F32)).sum()

    inputs = normal(0, x, F32), normal(1, w, F32)
    assert verdicts(loss, *inputs, fuse=fuse) == (1, set())
    got = jax.jit(jax.grad(jaxops.autocast(loss, "c=bf16", quantize=ANY_SIZE, fuse=fuse), (0, 1)))(*inputs)
    assert error(got, jax.grad(loss, (0, 1))(*inputs)) < 0.015


def test_our_own_ops_and_scanned_layers_are_quantised():
    def model(ws, x):
        def block(x, w):
            return jaxops.gated_mlp(jaxops.linear(x, w), w, w, w) @ w, None

        return lax.scan(jax.checkpoint(block), x, ws)[0]

    assert verdicts(model, jnp.ones((3, 8, 8)), jnp.ones((4, 8))) == (15, set())


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"quantize must be .* got 'int7'"):
        jaxops.autocast(jnp.matmul, "c=bf16", quantize="int7")
    with pytest.raises(ValueError, match="half_scopes='sturdy' matches no"):
        jaxops.autocast(in_scope, "c=bf16", quantize="int8", half_scopes="sturdy")(
            jnp.ones((2, 2)), jnp.ones((2, 2))
        )


@pytest.mark.parametrize("offset", [0, 25])
def test_diagnose_names_the_layer_that_8_bits_harm(offset):
    def loss(ws, x):
        for number, w in enumerate(ws):
            with jax.named_scope(f"layer{number}"):
                # The weight cancels the offset, but not the coarser levels that it causes.
                x = x + jnp.tanh((x + offset * (number == 2)) @ (w - w.mean(0)))
        return jnp.square(x).mean()

    inputs = [normal(seed, (64, 64), F32, 0.1) for seed in range(4)], normal(9, (128, 64), F32)
    report = jaxops.diagnose(loss, "f32", quantize=ANY_SIZE, tolerance=0.05)(*inputs)
    assert report.is_healthy == (not offset)
    assert [(each.kind, each.scope) for each in report.findings] == [("quantization", "layer2")] * bool(
        offset
    )
    scope = {"jaxops": jaxops, "loss": loss}
    exec(report.call, scope)
    measured = error(jax.jit(jax.grad(scope["mixed"]))(*inputs), jax.grad(loss)(*inputs))
    assert measured == pytest.approx(report.error_after, rel=0.1) and measured < 0.05
    assert report.to_dict()["half_scopes"] == ["^layer2$"] * bool(offset) and "8 bits" in str(report)
