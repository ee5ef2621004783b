"""`jaxops.optim.apply_gradients` on models' own trees."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core

from jaxops.optim import apply_gradients, mixed_precision
from tests.constants import BF16, F32
from tests.optim.support import Run, mixed_params, update_then_apply
from tests.support import assert_same_tree, normal

MOMENTUM = optax.sgd(0.25, momentum=0.5)
each_optimizer = pytest.mark.parametrize(
    "optimizer", [mixed_precision(MOMENTUM), MOMENTUM], ids=["ours", "plain"]
)


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"rounding": "stochastic"}], ids=str)
def test_it_gives_what_update_and_apply_updates_do(options):
    ours, theirs = (
        Run(form, mixed_params(), MOMENTUM, loss_scale="dynamic", **options).step(
            1.0, jnp.inf, 0.375, -2.0, 3.0
        )
        for form in (apply_gradients, update_then_apply)
    )
    assert_same_tree((ours.params, ours.state), (theirs.params, theirs.state))


def test_any_optax_optimizer_will_do():
    params, optimizer = mixed_params(), optax.adamw(0.1, eps=1e-3)
    arguments = optimizer, params, optimizer.init(params), params
    assert_same_tree(apply_gradients(*arguments), update_then_apply(*arguments))


class Model(eqx.Module):
    layers: list
    ids: jax.Array
    key: jax.Array

    def __init__(self):
        first, second = (eqx.nn.Linear(2, 2, dtype=BF16, key=jax.random.key(seed)) for seed in range(2))
        self.layers = [first, jax.nn.tanh, eqx.nn.Dropout(0.5, inference=True), second]
        self.ids, self.key = jnp.arange(2), jax.random.key(2)

    def __call__(self, x):
        return functools.reduce(lambda x, layer: layer(x), self.layers, x).sum()


def step_twice(optimizer, gradients, state, params):
    """The second call shows that the first left a state of the same structure."""
    structure = jax.tree.structure(state)
    for _ in range(2):
        params, state = eqx.filter_jit(apply_gradients)(optimizer, gradients, state, params)
    assert jax.tree.structure(state) == structure
    return params


def ones(tree):
    return jax.tree.map(jnp.ones_like, tree)


def moved(leaf):
    """By two steps of MOMENTUM on a gradient of 1."""
    return (leaf.astype(F32) - 0.625).astype(leaf.dtype)


@each_optimizer
@pytest.mark.parametrize("trains", ["every float", "the last layer"])
@pytest.mark.parametrize("initialised", ["what trains", "every float"])
def test_a_whole_equinox_model(optimizer, trains, initialised):
    model = jax.tree.map(lambda x: jnp.round(8 * x) / 8 if eqx.is_inexact_array(x) else x, Model())
    floats = trained = eqx.filter(model, eqx.is_inexact_array)
    if trains == "the last layer":
        trained = eqx.tree_at(
            lambda model: model.layers[0], floats, replace_fn=lambda x: eqx.filter(x, False)
        )
    state = optimizer.init(trained if initialised == "what trains" else floats)
    wanted = eqx.combine(jax.tree.map(moved, trained), model)
    assert eqx.tree_equal(step_twice(optimizer, ones(trained), state, model), wanted)


@pytest.mark.parametrize("part", [eqx.is_array, lambda _: True], ids=["arrays", "everything"])
def test_our_state_may_be_made_from_more_of_an_equinox_model(part):
    optimizer, model = mixed_precision(MOMENTUM), Model()
    gradients = eqx.filter_grad(Model.__call__)(model, jnp.ones(2, BF16))
    got = step_twice(optimizer, gradients, optimizer.init(eqx.filter(model, part)), model)
    assert eqx.tree_equal(
        got, step_twice(optimizer, gradients, optimizer.init(eqx.filter(model, eqx.is_inexact_array)), model)
    )
    assert not eqx.tree_equal(got, model)


@each_optimizer
@pytest.mark.parametrize("container", [dict, core.freeze])
def test_all_of_a_linen_models_variables(optimizer, container):
    trained = {"params": {"kernel": jnp.ones(2, BF16)}}
    variables = container(trained | {"batch_stats": {"mean": jnp.ones(2)}})
    got = step_twice(optimizer, container(trained), optimizer.init(container(trained)), variables)
    assert_same_tree(got, container(dict(variables) | jax.tree.map(moved, trained)))


@pytest.mark.parametrize(
    "optimizer", [mixed_precision(optax.adamw(0.1)), optax.adamw(0.1)], ids=["ours", "plain"]
)
def test_neither_integers_nor_weights_without_a_gradient_decay(optimizer):
    params = {"w": jnp.ones(1), "idle": jnp.full(1, 1e4, BF16), "ids": jnp.array([2**30 + 1])}
    gradients = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params) | {"idle": None}
    new, _ = apply_gradients(optimizer, gradients, optimizer.init(params), params)
    assert new["idle"] is params["idle"] and new["ids"] is params["ids"]
    assert new["w"].item() == pytest.approx(0.9, abs=1e-4)


@each_optimizer
def test_numpy_arrays_and_python_numbers(optimizer):
    params = [np.ones(1, np.float16), 1.0]
    new, _ = apply_gradients(optimizer, params, optimizer.init(params), params)
    assert [(leaf.item(), leaf.dtype) for leaf in new] == [(0.75, np.float16), (0.75, F32)]


def test_frozen_parameters_need_no_gradient():
    optimizer = mixed_precision(MOMENTUM, frozen="base")
    params = {"base": jnp.ones(2, BF16), "lora": jnp.ones(2, BF16)}
    got = step_twice(optimizer, {"lora": params["lora"]}, optimizer.init(params), params)
    assert_same_tree(got, params | {"lora": moved(params["lora"])})


@pytest.mark.parametrize("wrap", [mixed_precision, lambda optimizer: optimizer], ids=["ours", "plain"])
def test_extra_arguments_reach_the_optimizer(wrap):
    def update(gradients, state, params, *, rate):
        return -rate * gradients, state

    optimizer, w = wrap(optax.GradientTransformationExtraArgs(lambda _: (), update)), jnp.ones(1, BF16)
    step = jax.jit(functools.partial(apply_gradients, optimizer))
    assert step(w, optimizer.init(w), w, rate=0.25)[0].item() == 0.75


PARAMS = {"w": normal(0, (2,), F32)}
OURS = mixed_precision(MOMENTUM)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"optimizer": optax.sgd}, TypeError, "must be an Optax transformation"),
        (
            {"gradients": {"v": PARAMS["w"]}},
            ValueError,
            "for 'v' but no such parameter; they start with ['w']",
        ),
        ({"gradients": {"w": jnp.ones(1)}}, ValueError, "must have its parameter's shape, (2,); got (1,)"),
        ({"gradients": (PARAMS, "aux")}, ValueError, "for '0/w' but no such parameter"),
        ({"gradients": None}, ValueError, "gradients has no float array; got None"),
        ({"state": PARAMS}, TypeError, "state must come from this optimizer's init; got dict"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"optimizer": OURS, "gradients": PARAMS, "state": OURS.init(PARAMS), "params": PARAMS}
    with pytest.raises(error, match=re.escape(message)):
        apply_gradients(**arguments | changes)
