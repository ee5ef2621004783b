"""`diagnose` sees into calls, loops, custom rules and shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.diagnose.support import V, W, X, blamed, line_of


def layer(w, x, gain=1e5):
    z = (x * gain) @ w  # planted
    return jnp.tanh(z / gain)


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(lambda w, x: function(w, x))
    wrapped.defvjp(lambda w, x: (function(w, x), (w, x)), lambda saved, g: jax.vjp(function, *saved)[1](g))
    return wrapped


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(lambda w, x: function(w, x))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def in_shards(function):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))

    def twice(w, x):
        return lax.scan(lambda h, _: (function(w, h), None), x, length=2)[0]

    return jax.shard_map(twice, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda function: jax.vmap(function, (None, 0)),
    "cond": lambda function: lambda w, x: lax.cond(x[0, 0] < 99, function, lambda w, x: x @ w, w, x),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "shard_map": in_shards,
}


@pytest.mark.parametrize("wrapper", [*list(WRAPPERS)[:-1], pytest.param("shard_map", marks=pytest.mark.long)])
def test_the_line_inside_is_named_and_fixed(wrapper):
    report = jaxops.diagnose(lambda w, x: WRAPPERS[wrapper](layer)(w, x).sum(), "c=f16")(W, X)
    assert blamed(report) == [("overflow", "forward", line_of(layer))]
    assert report.error_after < 1e-3


@pytest.mark.long
def test_a_branch_that_is_not_taken_is_no_finding():
    def loss(w, x):
        return lax.cond(x[0, 0] > 99, layer, lambda w, x: jnp.tanh(x @ w), w, x).sum()

    assert jaxops.diagnose(loss, "c=f16")(W, X).is_healthy


@pytest.mark.parametrize("reverse", [False, True])
def test_the_step_of_a_scan_is_given(reverse):
    def loss(w, x, gains):
        return lax.scan(lambda h, gain: (layer(w, h, gain), None), x, gains, reverse=reverse)[0].sum()

    report = jaxops.diagnose(loss, "c=f16")(W, X, np.float32([1, 1, 1e6, 1, 1e6, 1]))
    assert [(each.source, each.steps) for each in report.findings] == [
        (line_of(layer), (4 if reverse else 2,))
    ]
    assert f"at step {4 if reverse else 2}" in str(report)


@pytest.mark.long
def test_the_steps_of_nested_loops_are_given():
    def loss(w, x, gains):
        def inner(h, row):
            return lax.scan(lambda h, gain: (layer(w, h, gain), None), h, row)[0], None

        return lax.scan(inner, x, gains)[0].sum()

    report = jaxops.diagnose(loss, "c=f16")(W, X, jnp.ones((3, 4)).at[1, 2].set(1e6))
    assert [each.steps for each in report.findings] == [(1, 2)]


@pytest.mark.long
def test_the_step_of_a_rounding_is_given():
    def loss(w, x, offsets):
        def step(h, offset):
            z = (h + offset) @ w  # planted
            return jnp.tanh(z - z.mean(0)), None

        return jnp.square(lax.scan(step, x, offsets)[0] - 1).mean()

    report = jaxops.diagnose(loss, "c=bf16")(W, X, np.float32([0, 200, 0, 0]))
    assert [(each.kind, each.source, each.steps) for each in report.findings] == [
        ("rounding", line_of(loss), (1,))
    ]
    # It is the only product, so its switches must do what autocast does.
    assert report.findings[0].error == pytest.approx(report.error, rel=0.02)


@pytest.mark.long
def test_the_step_of_a_while_loop_is_given():
    def loss(w, x):
        def step(state):
            return state[0] + 1, layer(V, state[1], jnp.where(state[0] == 3, 1e6, 1))

        return (lax.while_loop(lambda state: state[0] < 5, step, (0, x))[1] @ w).sum()

    report = jaxops.diagnose(loss, "c=f16")(W, X)
    assert [(each.source, each.steps) for each in report.findings] == [(line_of(layer), (3,))]


def test_a_line_of_a_backward_rule_is_named_and_fixed():
    @jax.custom_vjp
    def product(w, x):
        return x @ w

    def backward(x, g):
        return (x * 1e6).T @ g / 1e6, None  # planted

    product.defvjp(lambda w, x: (x @ w, x), backward)
    report = jaxops.diagnose(lambda w, x: jnp.sin(product(w, x)).sum(), "c=f16")(W, X)
    assert blamed(report) == [("overflow", "backward", line_of(backward))]
    assert report.error_after < 1e-3


@pytest.mark.long
def test_arguments_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        w, x = jax.device_put((W, X), (jax.P(), jax.P("data")))
        report = jaxops.diagnose(lambda w, x: layer(w, x).sum(), "c=f16")(w, x)
    assert blamed(report) == [("overflow", "forward", line_of(layer))]


@pytest.mark.long
def test_a_long_program_is_cut_into_pieces_that_agree_with_the_whole():
    def loss(weights, x):
        for place, w in enumerate(weights):
            x = x + layer(w, x, 1e5 if place == 21 else 1) / 10
        return jnp.square(x).mean()

    weights = [W, V] * 20
    report = jaxops.diagnose(loss, "c=f16")(weights, X)
    assert [(each.source, each.parameter) for each in report.findings] == [(line_of(layer), "21")]
    assert report.float32_loss == pytest.approx(float(jax.jit(loss)(weights, X)), rel=1e-5)


@pytest.mark.long
def test_each_layer_of_a_stacked_weight_is_judged_by_itself():
    def loss(weights, x):
        def step(h, inputs):
            w, factor = inputs
            return h + factor * jnp.tanh(h @ w), None  # planted

        return lax.scan(step, x, (weights, np.float32([1, 1e-9, 1])))[0].sum()

    report = jaxops.diagnose(loss, "c=f16")(jnp.stack([W, V, W]), X)
    assert [(each.source, each.steps) for each in report.findings] == [(line_of(loss), (1,))]
    assert report.error < 1e-3
