"""What `diagnose` blames, and what its fix does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.diagnose.support import V, W, X, blamed, inputs, line_of, two_layers
from tests.diagnose.survey import Call, Draw


@pytest.mark.parametrize("policy", ["c=f16", "c=bf16"])
def test_a_healthy_model_has_no_finding(policy):
    call = Call(two_layers, *inputs())
    report = call.diagnose(policy)
    assert (report.findings, report.full_scopes, report.own_fault, report.is_healthy) == ([], [], None, True)
    assert report.error == pytest.approx(call.error(policy), rel=0.02)
    assert report.float32_loss == pytest.approx(float(two_layers(*inputs())), rel=1e-6)
    assert (report.loss_scale == 1) == (policy == "c=bf16")


def test_an_overflow_is_blamed_where_it_starts_and_fixed():
    call = Call(two_layers, *inputs(gain=1e5))
    report = call.diagnose("c=f16")
    assert blamed(report) == [("overflow", "forward", line_of(two_layers))]
    assert (report.error, report.findings[0].parameter, len(report.full_scopes)) == (np.inf, "w", 1)
    after = call.error("c=f16", report.loss_scale, full_scopes=report.full_scopes)
    assert report.error_after == pytest.approx(after, rel=0.02) and after < 1e-3

    again = call.diagnose("c=f16", loss_scale=report.loss_scale, full_scopes=report.full_scopes)
    assert again.is_healthy and again.full_scopes == report.full_scopes


@pytest.mark.parametrize(("weight", "kind"), [(1e-6, "underflow"), (1e8, "overflow")])
def test_a_loss_scale_alone_fixes_a_backward_that_is_out_of_range(weight, kind):
    call = Call(two_layers, *inputs(weight=weight))
    report = call.diagnose("c=f16")
    assert blamed(report) == [(kind, "backward", line_of(two_layers, "head"))]
    assert report.full_scopes == [] and call.error("c=f16", report.loss_scale) < 1e-3


def test_the_examined_loss_scale_counts():
    diagnose = jaxops.diagnose(two_layers, "c=f16", loss_scale=jaxops.DynamicLossScale(2.0**24))
    assert diagnose(*inputs(weight=1e-6)).is_healthy
    assert blamed(diagnose(*inputs())) == [("overflow", "backward", line_of(two_layers, "head"))]


def test_a_difference_of_large_products_is_a_rounding():
    def loss(w, x, shared):
        h = jnp.tanh(x @ w)
        h = h @ (shared + w) - h @ shared  # planted
        return jnp.square(jnp.tanh(h) @ w).mean()

    call = Call(loss, W, X, 200 * V)
    report = call.diagnose("c=bf16")
    assert blamed(report) == [("rounding", "forward", line_of(loss))]
    assert call.error("c=bf16", full_scopes=report.full_scopes) < 0.01 < 0.1 < call.error("c=bf16")


def test_a_rounding_that_xla_would_skip_is_seen():
    def loss(w, x):
        return jnp.sum(((w * x).astype(jnp.float16).astype(jnp.float32) / x) ** 2)  # planted

    report = jaxops.diagnose(loss, "c=f16")(jnp.ones(4), jnp.full(4, 1e5))
    assert blamed(report) == [("overflow", "forward", line_of(loss))]
    assert "dtypes of its own" in report.verdict


@pytest.mark.long
def test_two_faults_are_two_findings_and_the_fatal_one_is_first():
    def loss(params, x):
        side = x @ params["v"]  # faint
        z = (x * 1e5) @ params["w"]  # planted
        return jnp.tanh(z / 1e5 + side * 1e-9).mean()

    report = jaxops.diagnose(loss, "c=f16")({"w": W, "v": V}, X)
    assert blamed(report) == [
        ("overflow", "forward", line_of(loss)),
        ("underflow", "backward", line_of(loss, "faint")),
    ]
    assert max(each.error_after for each in report.parameters) < 1e-3


def test_a_scope_picks_out_one_call_of_a_shared_line():
    def loss(weights, x):
        for place, (w, gain) in enumerate(zip(weights, [1, 1e5, 1], strict=True)):
            with jax.named_scope(f"block{place} (a+b)"):
                x = jnp.tanh((x * gain) @ w / gain)
        return x.sum()

    report = jaxops.diagnose(loss, "c=f16")([W, V, W], X)
    assert [(each.scope, each.parameter) for each in report.findings] == [("block1 (a+b)", "1")]
    rows = jaxops.explain(jaxops.autocast(loss, "c=f16", full_scopes=report.full_scopes))([W, V, W], X).rows
    assert sorted((row.float16, row.float32) for row in rows if row.op == "dot_general") == [(0, 1), (2, 0)]


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_a_mask_is_no_finding(fill):
    def loss(w, x):
        scores = x @ w @ x.T / 3 + jnp.where(jnp.tri(16, dtype=bool), 0, fill)
        return jnp.square(jax.nn.softmax(scores) @ x).mean()

    assert jaxops.diagnose(loss, "c=f16")(W, X).is_healthy


@pytest.mark.long
def test_a_gradient_that_is_noise_in_float32_is_no_finding():
    def loss(params, x):
        return jnp.tanh(jax.nn.standardize(x @ params["w"] + params["b"], 0) @ V).mean()

    report = jaxops.diagnose(loss, "c=f16")({"w": W, "b": X[0]}, X)
    assert report.is_healthy and {each.name: each.is_noise for each in report.parameters} == {
        "w": False,
        "b": True,
    }


def test_it_says_when_only_float32_helps():
    def chaotic(w, x):
        return lax.scan(lambda h, _: (jnp.tanh(6 * h @ w), None), x, length=12)[0].mean()

    report = jaxops.diagnose(chaotic, "c=bf16")(W, X)
    assert not report.is_healthy and "nothing short of float32 helps" in report.verdict.lower()


@pytest.mark.long
def test_what_fusion_fixes_is_no_finding():
    def loss(w, x):
        q = (x @ w * 200).reshape(1, 16, 1, 8)
        mixed = jax.nn.dot_product_attention(q, q, x.reshape(q.shape))  # planted
        return jnp.square(mixed.reshape(x.shape) @ w).mean()

    orthogonal = np.linalg.qr(W)[0], X / jnp.linalg.norm(X, axis=1, keepdims=True) * 2
    assert blamed(jaxops.diagnose(loss, "c=f16")(*orthogonal)) == [("overflow", "forward", line_of(loss))]
    assert jaxops.diagnose(loss, "c=f16", fuse=True)(*orthogonal).findings == []


def test_our_op_is_judged_with_the_roundings_of_other_devices():
    def loss(w, x):
        return jaxops.linear(x, w).sum() * 1e-9  # planted

    draw = Draw(1)
    report = jaxops.diagnose(loss, "c=f16")(draw.weight(64, 64), draw.normal(64, 64))
    assert blamed(report) == [("underflow", "backward", line_of(loss))]
    assert (report.findings[0].op, report.findings[0].scope) == ("linear", "")


@pytest.mark.long
def test_near_ties_at_a_relu_are_no_finding():
    def loss(weights, x):
        for w in weights:
            x = jax.nn.relu(x @ w) * 1.4
        return (x * target).sum()

    draw = Draw(2)
    target, call = draw.normal(64, 32), Call(loss, list(draw.weight(6, 32, 32)), draw.normal(64, 32))
    assert call.error("c=bf16") > 0.06
    report = call.diagnose("c=bf16")
    assert report.is_healthy and "near ties" in report.verdict


@pytest.mark.long
def test_a_line_that_no_loss_scale_suits_is_kept_in_float32():
    def loss(params, x):
        faint = x @ params["v"]  # planted
        return jnp.tanh(x @ params["w"] + 1e-14 * faint).mean()

    report = jaxops.diagnose(loss, "c=f16")({"w": W, "v": V}, X)
    assert blamed(report) == [("underflow", "backward", line_of(loss))]
    assert len(report.full_scopes) == 1 and re.search(report.full_scopes[0], line_of(loss))
    assert max(each.error_after for each in report.parameters) < 1e-3
