"""Which kernel runs, what it is asked for, and what `explain` says of it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.constants import BF16, F32
from tests.support import compiled_text, custom_calls, layer_inputs, with_gradients

INPUTS = X, W, BIAS, DOUT = layer_inputs((96,), 64, 192, BF16)
gelu_layer = functools.partial(jaxops.linear, activation="gelu")
training_step = functools.partial(with_gradients, gelu_layer)


def test_one_custom_call_each_way_and_nothing_else():
    text = compiled_text(training_step, *INPUTS)
    assert custom_calls(training_step, *INPUTS) == ["linear_forward", "linear_backward"]
    assert not re.search(r" (dot|fusion|reduce|convert)\(", text)


def test_the_op_is_a_custom_vjp():
    assert "custom_vjp_call" in str(jax.make_jaxpr(jaxops.linear)(X, W))


def buffers(fn, *arguments):
    text = jax.jit(fn).lower(*arguments).as_text()
    return re.findall(r'operands = "([\w,]*)", results = "([\w,]*)"', text)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (0, ("dout,preactivation,w", "dx")),
        (1, ("dout,preactivation,x", "dw")),
        (2, ("dout,preactivation", "dbias")),
    ],
)
def test_gradients_that_nobody_uses_are_not_computed(index, expected):
    not_asked = jax.grad(lambda *inputs: gelu_layer(*inputs).sum(), index)
    assert expected in buffers(not_asked, X, W, BIAS)
    assert expected in buffers(lambda *inputs: training_step(*inputs)[1 + index], *INPUTS)


def test_inference_writes_no_preactivation():
    assert [results for _, results in buffers(gelu_layer, X, W)] == ["out"]
    assert [results for _, results in buffers(lambda *inputs: training_step(*inputs)[0], *INPUTS)] == ["out"]


@pytest.mark.parametrize(("activation", "written"), [(None, "out"), ("relu", "out"), ("gelu", "out,slope")])
def test_relu_saves_no_preactivation(activation, written):
    step = functools.partial(with_gradients, functools.partial(jaxops.linear, activation=activation))
    assert sorted(results for _, results in buffers(step, *INPUTS)) == ["dx,dw,dbias", written]


def test_only_what_the_gradient_needs_is_saved():
    _, pullback = jax.vjp(lambda x: jaxops.linear(x, W, BIAS), X)
    assert [leaf.shape for leaf in jax.tree.leaves(pullback)] == [W.shape]


def test_config_is_part_of_jits_cache_key_and_nests():
    step = jax.jit(lambda x, w: jaxops.linear(x, w))

    def uses_ffi():
        return "jaxops_linear_forward" in step.lower(X, W).as_text()

    assert uses_ffi()
    with jaxops.config(implementation="xla"):
        assert not uses_ffi()
        with jaxops.config(forward_mode=True):
            assert not uses_ffi()
        with jaxops.config(implementation=None):
            assert uses_ffi()
        assert custom_calls(functools.partial(jaxops.linear, implementation="ffi"), X, W)
    assert uses_ffi()


def test_the_backward_follows_the_config_of_its_forward():
    def layer(*inputs):
        with jaxops.config(implementation="xla"):
            return gelu_layer(*inputs)

    assert custom_calls(functools.partial(with_gradients, layer), *INPUTS) == []


@pytest.mark.parametrize("option", [{"implementation": "fast"}, {"interpret": "no"}, {"forward_mode": None}])
def test_config_checks_its_arguments(option):
    ((name, value),) = option.items()
    with (
        pytest.raises((TypeError, ValueError), match=f"{name} must be .* got {value!r}"),
        jaxops.config(**option),
    ):
        pass


@pytest.mark.parametrize(
    ("implementation", "platform", "reason"),
    [
        ("pallas_gpu", "cpu", "it runs on cuda, and this program is for cpu"),
        ("pallas_tpu", "cpu", "it runs on tpu"),
        ("ffi", "tpu", "it runs on cpu and cuda, and this program is for tpu"),
        ("pallas_gpu", "rocm", "it runs on cuda, and this program is for rocm"),
    ],
)
def test_a_named_implementation_raises_instead_of_falling_back(implementation, platform, reason):
    traced = jax.jit(functools.partial(jaxops.linear, implementation=implementation)).trace(X, W)
    with pytest.raises(
        ValueError, match=f"implementation='{implementation}' can't run linear_forward: {reason}"
    ):
        traced.lower(lowering_platforms=(platform,))


def test_float64_goes_to_xla_and_says_so():
    with jax.enable_x64():
        x = jnp.ones((2, 2), np.float64)
        (row,) = jaxops.explain(jaxops.linear)(x, x).kernels
        assert (row.implementation, row.why, row.other) == ("xla", "the CPU kernels have no float64", 1)
        with pytest.raises(ValueError, match="no float64"):
            jaxops.linear(x, x, implementation="ffi")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_lower_to_plain_xla(platform):
    text = jax.jit(training_step).trace(*INPUTS).lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text
    # The forward's epilogue needs float32. The gradients are asked for in the dtype that they are stored in.
    assert re.findall(r"dot_general.*xbf16>, tensor<\w+xbf16>\) -> tensor<\w+x(bf16|f32)>", text) == [
        "f32",
        "bf16",
        "bf16",
    ]


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "why"),
    [
        (8, 4, 128, BF16, ""),
        (4096, 512, 1, BF16, "under 8"),
        (4096, 512, 10, BF16, ""),
        (4096, 8, 10, BF16, "under 32"),
        (4096, 3, 64, F32, ""),
        (4096, 512, 48, F32, "under 64"),
        (1, 512, 512, F32, "fewer than 8"),
    ],
)
def test_explain_agrees_with_the_compiled_program(m, k, n, dtype, why):
    inputs = layer_inputs((m,), k, n, dtype)
    rows = jaxops.explain(training_step)(*inputs).kernels
    assert [(row.implementation, why in row.why) for row in rows] == [("xla" if why else "ffi", True)] * 2
    assert [row.op for row in rows if row.implementation == "ffi"] == custom_calls(training_step, *inputs)


def test_explain_counts_calls_by_dtype_and_keeps_other_arguments_static():
    def model(x, w, *, layers, name):
        jnp.sin(x)  # Dead code isn't counted.
        x, _ = jax.lax.scan(lambda x, _: (jaxops.linear(x, w, policy="c=bf16"), None), x, length=layers)
        return jnp.exp(jaxops.linear(x, w)), name

    report = jaxops.explain(model)(X, jax.ShapeDtypeStruct((64, 64), F32), layers=3, name="text")
    counts = {row.op: (row.float16, row.bfloat16, row.float32) for row in report.rows}
    assert counts == {"linear_forward": (0, 3, 1), "exp": (0, 0, 1)}
    assert str(report).splitlines()[1].split() == ["linear_forward", "0", "3", "1", "0", "ffi"]


@pytest.mark.parametrize("implementation", ["ffi", "xla"])
def test_explain_counts_the_flops_that_cost_analysis_cannot_see(implementation):
    def model(x, w):
        return jax.lax.scan(lambda x, _: (jaxops.linear(x, w) + 1, None), x, length=3)[0]

    with jaxops.config(implementation=implementation):
        report = jaxops.explain(model)(X, W[:, :64])
        step = jaxops.explain(functools.partial(with_gradients, jaxops.linear))(X, W, DOUT)
    assert report.flops == 3 * 96 * 64 * (2 * 64 + 1) and str(report).endswith("2,377,728 FLOPs")
    assert step.flops == 6 * 96 * 64 * 192
