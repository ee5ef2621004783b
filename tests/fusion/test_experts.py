"""Mixtures of experts under `fuse=True`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from bench.zoo import experts
from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.fusion.support import assert_same_in_float32, differentiated, fusing, listed
from tests.support import assert_normwise, assert_tracks_float32, custom_calls, normal

SIZES = np.array([2, 0, 4], np.int32)


def general(x_summed, w_summed, group, ragged):
    numbers = lax.RaggedDotDimensionNumbers((([x_summed], [w_summed]), ([], [])), [ragged], group)
    return lambda x, w: lax.ragged_dot_general(x, w, SIZES, numbers)


def mapped(x, w):
    return jax.vmap(lax.ragged_dot)(x, w, np.stack([SIZES, SIZES[::-1]]))


def einsum(text):
    sizes = {"b": 2, "e": 3, "c": 7, "d": 4, "f": 5}
    shapes = ([sizes[letter] for letter in each] for each in text.partition("->")[0].split(","))
    return functools.partial(jnp.einsum, text), *shapes, "linear"


FORMS = {
    "ragged_dot": (lambda x, w: lax.ragged_dot(x, w, SIZES), (7, 4), (3, 4, 5), "ragged_dot"),
    "transposed weights": (general(1, 2, [0], 0), (7, 4), (3, 5, 4), "ragged_dot"),
    "transposed rows": (general(0, 1, [0], 1), (4, 7), (3, 4, 5), "ragged_dot"),
    "groups in the middle": (general(1, 0, [1], 0), (7, 4), (4, 3, 5), "ragged_dot"),
    "groups last": (general(1, 1, [2], 0), (7, 4), (5, 4, 3), "ragged_dot"),
    "a vmap": (mapped, (2, 7, 4), (2, 3, 4, 5), "ragged_dot"),
    **{
        text: einsum(text)
        for text in (
            "ecd,edf->ecf",
            "ecd,efd->ecf",
            "edf,ecd->ecf",
            "becd,edf->becf",
            "edf,bced->bcef",
            "ced,def->efc",
        )
    },
}


@pytest.mark.parametrize(("fn", "x", "w", "op"), FORMS.values(), ids=FORMS)
def test_each_form_is_fused_and_means_the_same(fn, x, w, op):
    inputs = normal(0, x, F32), normal(1, w, F32)
    report = jaxops.explain(jax.grad(fusing(lambda *inputs: fn(*inputs).sum())))(*inputs)
    assert [(each.op, each.calls) for each in report.fused] == [(op, 1)] and not report.near_misses
    assert_same_in_float32(fn, *inputs)


def test_groups_along_the_summed_axis_are_left_with_the_reason():
    report = jaxops.explain(fusing(general(0, 0, [], 0)))(normal(0, (7, 4), F32), normal(1, (7, 5), F32))
    assert [(miss.op, miss.why[:35]) for miss in report.near_misses] == [
        ("ragged_dot", "its groups lie along a summed or a ")
    ]


def test_a_request_for_precision_keeps_float32_and_the_op():
    def fn(x, w):
        return lax.ragged_dot(x, w, SIZES, "highest")

    inputs = normal(0, (7, 4), F32), normal(1, (3, 4, 5), F32)
    assert listed(fusing(fn), *inputs) == ["ragged_dot"]
    with pytest.warns(RuntimeWarning, match="highest precision"):
        assert_normwise(jaxops.autocast(fn, "c=bf16", fuse=True)(*inputs), f64(fn(*inputs)))


LAYERS, TOKENS = experts.init(jax.random.key(0), 1, 8, 32, 24), normal(1, (50, 32), F32)


def test_a_mixture_fuses_with_its_gating():
    assert listed(fusing(experts.loss), LAYERS, TOKENS) == ["gated silu", "linear", *["ragged_dot"] * 3]
    assert_same_in_float32(experts.loss, LAYERS, TOKENS)
    inputs = jax.tree.map(lambda x: x.astype(BF16).astype(F32), (LAYERS, TOKENS))
    assert_tracks_float32(*(differentiated(each)(*inputs) for each in (fusing(experts.loss), experts.loss)))


def test_the_router_chooses_as_without_rounded_logits():
    def chosen(layer, x):
        return experts.mixture(layer, x), lax.top_k(x @ layer["router"], 2)[1]

    inputs = jax.tree.map(lambda x: x.astype(BF16).astype(F32), (LAYERS[0], normal(2, (2000, 32), F32)))
    assert np.array_equal(fusing(chosen)(*inputs)[1], chosen(*inputs)[1])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_batch_of_experts_runs_our_kernel_on_each_devices_own(kind):
    def fn(x, w):
        return jnp.einsum("ecd,edf->ecf", x, w)

    inputs = normal(0, (4, 64, 64), F32), normal(1, (4, 64, 128), F32, 0.1)
    expected, step = differentiated(fn)(*inputs), differentiated(fusing(fn, policy="c=f32"))
    mesh = jax.make_mesh((2, 2), ("data", "experts"), (kind,) * 2)
    with jax.set_mesh(mesh), jaxops.config(implementation="ffi"):
        inputs = jax.device_put(inputs, (P("experts", "data"), P("experts")))
        results = step(*inputs)
        assert custom_calls(step, *inputs) == ["grouped_forward", "grouped_backward"]
    for got, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert_normwise(np.asarray(got), f64(exact))


def test_explain_counts_each_rows_work_once_in_jaxs_gradient():
    gradient = jax.grad(lambda w, x: lax.ragged_dot(x, w, SIZES).sum())
    assert jaxops.explain(gradient)(normal(0, (3, 4, 5), F32), normal(1, (7, 4), F32)).flops == 2 * 7 * 4 * 5


def test_transposed_weights_are_read_where_they_lie():
    def fn(x, w):
        """As in Gemma 4, gate and up are one array of [experts, 2, hidden, width]."""
        return lax.ragged_dot(x, w.transpose(0, 3, 1, 2).reshape(3, 4, 10), SIZES)

    inputs = normal(0, (7, 4), F32), normal(1, (3, 2, 5, 4), F32)
    assert "transpose[" not in str(jax.make_jaxpr(jax.grad(lambda *xs: fusing(fn)(*xs).sum(), 1))(*inputs))
    assert_same_in_float32(fn, *inputs)


def test_a_result_that_a_softmax_reads_is_not_rounded():
    def fn(x, w):
        return jax.nn.softmax(0.1 * (x @ w))

    inputs = [normal(seed, shape, BF16).astype(F32) for seed, shape in enumerate([(2, 7, 16), (2, 16, 20)])]
    assert_normwise(jax.jit(fusing(fn))(*inputs), f64(fn(*inputs)))
