"""What `diagnose` takes, and what it refuses."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.diagnose.support import V, W, X, blamed, inputs, line_of, two_layers


def test_argnums_aux_keywords_and_static_values():
    def loss(tokens, w, rest, *, mode, key):
        assert mode == "train" and rest["name"] == "head"
        h = jaxops.dropout(w[tokens] @ rest["v"], 0.5, key=key)
        return jnp.square(h).sum() * rest["count"], {"mode": mode, "h": h}

    diagnose = jaxops.diagnose(loss, jnp.bfloat16, argnums=(1, -1), has_aux=True)
    rest = {"v": np.asarray(V), "count": np.int32(3), "name": "head", "unused": jnp.ones(2)}
    report = diagnose(np.arange(8), W, rest, mode="train", key=jax.random.key(0))
    assert [each.name for each in report.parameters] == ["w", "rest/unused", "rest/v"]
    assert report.is_healthy and 0 < report.error < 0.01


def test_weights_stored_in_16_bits():
    params, *rest = inputs(gain=1e5)
    report = jaxops.diagnose(two_layers, "c=f16")(jax.tree.map(jnp.float16, params), *rest)
    assert blamed(report) == [("overflow", "forward", line_of(two_layers))] and report.error_after < 1e-3


@pytest.mark.long
def test_float64_and_debugging_flags_are_no_obstacle():
    with jax.enable_x64(True), jax.debug_nans(True):
        report = jaxops.diagnose(two_layers, "c=f16")(*inputs(gain=1e5))
    assert blamed(report) == [("overflow", "forward", line_of(two_layers))]


def test_a_float32_policy_has_nothing_to_blame():
    report = jaxops.diagnose(two_layers, "c=f32")(*inputs())
    assert report.is_healthy and report.verdict == "Nothing in this function runs in 16 bits."


def test_the_tolerance_decides_what_is_healthy():
    assert not jaxops.diagnose(two_layers, "c=bf16", tolerance=1e-4)(*inputs()).is_healthy


def test_progress_is_on_stderr_when_asked_for(capsys):
    jaxops.diagnose(two_layers, "c=f16", progress=False)(*inputs())
    assert capsys.readouterr() == ("", "")
    jaxops.diagnose(two_layers, "c=f16", progress=True)(*inputs())
    out, err = capsys.readouterr()
    assert not out and re.match(
        r"diagnose: \d+ s, run 1: in float32\ndiagnose: \d+ s, run 2: under autocast", err
    )


@pytest.mark.parametrize(("seconds", "is_shown"), [(0.1, False), (60, True)])
def test_progress_is_shown_by_default_on_a_long_run(capsys, monkeypatch, seconds, is_shown):
    clock = iter(np.arange(1000) * seconds)
    monkeypatch.setattr(sys.modules["jaxops.diagnose.progress"], "monotonic", lambda: next(clock))
    jaxops.diagnose(two_layers, "c=f16")(*inputs())
    assert ("under autocast" in capsys.readouterr().err) == is_shown


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (lambda y: y, {}, "scalar floating-point loss; got float32[16, 8]"),
        (lambda y: y.sum()[None], {}, "got float32[1]"),
        (lambda y: y.argmax(), {}, "got int32[]"),
        (lambda y: None, {}, "got None"),
        (lambda y: {"loss": y.sum()}, {}, "got {'loss': float32[]}"),
        (
            lambda y: (y.sum(), y),
            {},
            "got (float32[], float32[16, 8]). If the second is not part of the loss",
        ),
        (lambda y: y.sum(), {"has_aux": True}, "(a scalar loss, aux); got float32[]"),
    ],
)
def test_a_result_that_is_no_loss_is_shown(result, options, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        jaxops.diagnose(lambda w, x: result(x @ w), "c=f16", **options)(W, X)


@pytest.mark.parametrize(
    ("options", "received"),
    [
        ({"fn": "loss"}, "'loss'"),
        ({"policy": "c=f17"}, "f17"),
        ({"argnums": 1.5}, "1.5"),
        ({"argnums": ()}, "()"),
        ({"has_aux": "yes"}, "'yes'"),
        ({"loss_scale": 0}, "0"),
        ({"loss_scale": "big"}, "'big'"),
        ({"tolerance": np.nan}, "nan"),
        ({"progress": "on"}, "'on'"),
        ({"level": "O9"}, "'O9'"),
        ({"full_scopes": ["("]}, "'('"),
        ({"fused": True}, "'fused'"),
    ],
)
def test_a_bad_option_is_shown_at_once(options, received):
    with pytest.raises((TypeError, ValueError), match=re.escape(received)):
        jaxops.diagnose(**{"fn": two_layers, "policy": "c=f16"} | options)


def test_arguments_that_cannot_be_examined_are_shown():
    diagnose = jaxops.diagnose(lambda w, x: (x @ w).sum(), "c=f16")
    with pytest.raises(TypeError, match="needs more positional arguments; got 0"):
        diagnose(w=W, x=X)
    with pytest.raises(TypeError, match=re.escape("some floating-point arrays; got [int32[8, 8]]")):
        diagnose(W.astype(jnp.int32), X)
    with pytest.raises(TypeError, match=r"needs a real batch.*\[8,8\]"):
        jax.jit(diagnose)(W, X)
