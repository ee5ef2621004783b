"""What `explain` says of layers that nearly fused."""

import inspect
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.nn import relu, silu

import jaxops
from tests.constants import F32
from tests.fusion.support import differentiated, fusing, inputs_of
from tests.fusion.test_lookalikes import TANGENTS, with_rule
from tests.fusion.test_patterns import CASES, NEAR_MISSES
from tests.support import example

pytestmark = pytest.mark.filterwarnings("ignore:autocast runs none")


def near_misses(fn, **options):
    return jaxops.explain(fusing(fn, **options))(*inputs_of(fn)).near_misses


REASONS = {
    "the gate is returned": ["gated_mlp: the result of dot_general is also returned"],
    "their product is returned": ["gated_mlp: the result of mul is also returned"],
    "two inputs": ["gated_mlp: the gate and up projections have different inputs"],
    "a scale in between": ["gated_mlp: mul lies between the gating and the last matmul"],
    "down sums the rows": ["gated_mlp: the last matmul doesn't sum over the one axis of features"],
    "up is transposed": ["gated_mlp: the gate and up projections arrange their axes differently"],
    "a broadcast up": ["gated: it multiplies the shape [2, 3, 4] by [1, 1, 4], not by its like"],
    "a residual": ["linear: add lies between the layer and its relu"],
    "a cast in between": ["linear: convert_element_type lies between the layer and its relu"],
    "a dot algorithm": ["linear: its precision names the algorithm F32_F32_F32"],
    "a bias in full precision": ["linear: add is inside full_precision()"],
    "two batch axes": [
        "linear: a matmul with batch axes is fused only in attention, or as one batch of matrices"
    ],
    "an outer product": [],
    "an integer product": ["linear: it computes in int32: cast its inputs to float32 or 16 bits"],
    "a bias after the activation": [],
}


@pytest.mark.parametrize("case", REASONS)
def test_reasons(case):
    assert [f"{miss.op}: {miss.why}" for miss in near_misses(NEAR_MISSES[case][0])] == REASONS[case]


@pytest.mark.parametrize(
    ("fn", "options", "why"),
    [
        (lambda x, w: jnp.maximum(x @ w, 0), {}, "has the slope 0.5 at 0"),
        (lambda x, w: with_rule(relu, TANGENTS["leaky"], True)(x @ w), {}, "a derivative rule of its own"),
        (lambda x, w: (z := x @ w, jnp.maximum(z, 0) ** 2), {}, "is also returned"),
        (lambda x, w: silu(x @ w), {"full": ["sigmoid"]}, "logistic is listed in full"),
        (lambda x, w, u, d: (silu(x @ w) * (x @ u)) @ d, {"full": ["gated"]}, "gated is listed in full"),
    ],
)
def test_more_reasons(fn, options, why):
    (miss,) = near_misses(fn, **options)
    assert why in miss.why


@pytest.mark.parametrize("case", CASES)
def test_what_fuses_whole_is_no_near_miss(case):
    assert near_misses(CASES[case][0]) == ()


def test_a_llama_has_none():
    llama = example("llama")
    config = llama.Config(num_hidden_layers=2)
    params = jax.eval_shape(lambda: llama.init(config, jax.random.key(0)))
    report = jaxops.explain(fusing(llama.loss))(config, params, jax.ShapeDtypeStruct((1, 9), jnp.int32))
    assert report.fused and not report.near_misses and "near miss" not in str(report)


def shared(x, square):
    z = x @ square  # Here.
    return relu(z) + jnp.tanh(z)


class Shared(nn.Module):
    @nn.compact
    def __call__(self, x):
        z = nn.Dense(4, use_bias=False)(x)  # Here.
        return relu(z) + jnp.tanh(z)


def marked_line(source):
    lines, first = inspect.getsourcelines(source)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if '# Here.' in line)}"


INSIDE = {
    "directly": shared,
    "jit": jax.jit(shared),
    "a scan": lambda x, square: jax.lax.scan(lambda h, _: (shared(h, square), None), x, length=3)[0],
    "a checkpoint": jax.checkpoint(shared),
    "many times": lambda x, square: shared(shared(shared(x, square), square), square),
}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize(
    "around", [lambda fn: fn, jax.jit, differentiated, jax.vmap], ids=["", "jit", "grad", "vmap"]
)
def test_the_users_line_survives_transformations_and_caches(inside, around):
    fn, x = around(fusing(INSIDE[inside])), jax.ShapeDtypeStruct((4, 4, 4), F32)
    square = jax.ShapeDtypeStruct((4, 4, 4) if around is jax.vmap else (4, 4), F32)
    for _ in range(2):
        (miss,) = jaxops.explain(fn)(x, square).near_misses
        assert (miss.op, miss.source) == ("linear", marked_line(shared))
        assert miss.why == "the result of dot_general is also used by tanh"


def test_the_line_is_the_users_and_not_the_frameworks():
    x = jax.ShapeDtypeStruct((3, 4), F32)
    report = jaxops.explain(fusing(Shared().apply))(jax.eval_shape(Shared().init, jax.random.key(0), x), x)
    assert [miss.source for miss in report.near_misses] == [marked_line(Shared)]
    assert re.search(r"\n\nnear miss +source +why\nlinear +test_near_misses.py:\d+ +the result", str(report))


def test_a_step_in_a_jitted_function_of_jaxs_has_the_line_of_each_call():
    def fn(x, w):
        first = silu(x @ w)
        return first, silu(x @ w)

    assert len({miss.source for miss in near_misses(fn, full=["sigmoid"])}) == 2


def test_a_librarys_jitted_function_has_the_line_of_each_caller():
    model = eqx.filter_jit(eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0)))
    (first,) = near_misses(lambda v: model(v), full=["max"])
    (second,) = near_misses(lambda v: model(v), full=["max"])
    assert first.source.startswith(__file__) and second.source.startswith(__file__) and first != second
