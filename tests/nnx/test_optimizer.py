"""Our optimizer inside `nnx.Optimizer`, and `apply_gradients` on NNX's trees."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops
from jaxops.optim import apply_gradients, mixed_precision
from tests.constants import BF16, F32
from tests.support import assert_same_tree, normal

X, MOMENTUM = normal(0, (8, 2), F32), optax.sgd(0.25, momentum=0.5)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.LoRALinear(2, 2, lora_rank=1, param_dtype=BF16, lora_param_dtype=BF16, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(2, 2, param_dtype=BF16, rngs=rngs)] * 2)  # Tied.

    def __call__(self, x):
        return (self.layers[1](self.layers[0](self.dropout(self.norm(self.first(x))))) ** 2).mean()


def gradients_of(model, optimizer, x=X):
    return nnx.grad(lambda model: optimizer.opt_state.loss_scale.scale(model(x)))(model)


def with_optimizer(**options):
    model = Model()
    tx = mixed_precision(MOMENTUM, **{"loss_scale": jaxops.DynamicLossScale(2)} | options)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def values(*nodes):
    return jax.tree.leaves([nnx.state(node, nnx.Not(nnx.RngKey)) for node in nodes])


def by_a_module(optimizer, model, gradients):
    new, state = apply_gradients(optimizer.tx, gradients, optimizer.opt_state, model)
    assert new.layers[0] is new.layers[1]
    nnx.update(model, nnx.state(new))
    optimizer.opt_state, optimizer.step[...] = nnx.data(state), optimizer.step[...] + 1


@pytest.mark.parametrize("options", [{}, {"every": 2, "frozen": "kernel$"}, {"loss_scale": None}], ids=str)
@pytest.mark.parametrize("form", [jaxops.nnx.apply_gradients, by_a_module])
def test_a_step_is_nnxs_own(form, options):
    def train(form):
        model, optimizer = with_optimizer(**options)
        step = nnx.jit(lambda model, optimizer: form(optimizer, model, gradients_of(model, optimizer)))
        for _ in range(2):
            step(model, optimizer)
        assert (model.first.kernel[...] == Model().first.kernel[...]).all() == ("frozen" in options)
        assert (model.first.lora.lora_b[...] != 0).all()
        return values(model, optimizer)

    assert_same_tree(train(form), train(nnx.Optimizer.update))


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
def test_states_and_modules_with_a_bare_optimizer(wrt):
    model, tx = Model(), mixed_precision(optax.sgd(0.25))
    state, gradients = tx.init(nnx.state(model, wrt)), jax.tree.map(jnp.ones_like, nnx.state(model, wrt))
    wanted = jax.tree.map(lambda p: p - 0.25, nnx.state(model, wrt))
    for params in (model, nnx.state(model), nnx.state(model, wrt)):
        new, _ = apply_gradients(tx, gradients, state, params)
        assert_same_tree(nnx.state(new, wrt), wanted)


@pytest.mark.parametrize("initialised", [nnx.state, lambda model: model], ids=["state", "module"])
def test_gradients_in_the_form_of_a_module(initialised):
    model, tx = nnx.Linear(2, 2, param_dtype=BF16, rngs=nnx.Rngs(0)), mixed_precision(MOMENTUM)
    gradients = jax.grad(lambda model: model(X[0]).sum())(model)
    new, _ = apply_gradients(tx, gradients, tx.init(initialised(model)), model)
    assert (new.bias[...].tolist(), model.bias[...].tolist()) == ([-0.25] * 2, [0] * 2)


@pytest.mark.parametrize("loss_scale", [None, 4, jaxops.DynamicLossScale(4, min_loss_scale=2)], ids=type)
@pytest.mark.parametrize("transform", [lambda fn: fn, nnx.jit], ids=["eager", "jit"])
def test_the_loss_scale_works_inside_an_nnx_optimizer(loss_scale, transform):
    def read(state):
        scale, x = state.loss_scale, {"w": nnx.Param(jnp.ones(1))}
        return jax.tree.leaves([scale.scale(x), scale.unscale(x), scale.adjust(False), state.stuck])

    model, optimizer = with_optimizer(loss_scale=loss_scale)
    for _ in range(2):
        got = transform(lambda optimizer: read(optimizer.opt_state))(optimizer)
        np.testing.assert_equal(got, read(nnx.as_pure(optimizer.opt_state)))
        optimizer.update(model, jax.tree.map(lambda p: p * np.nan, nnx.state(model, nnx.Param)))
    assert optimizer.opt_state.stuck


@pytest.mark.parametrize("copy", [nnx.clone, nnx.as_pure])
def test_a_skipped_step_puts_the_batch_statistics_back(copy):
    @nnx.jit
    def step(model, optimizer, x):
        statistics = copy(nnx.state(model, nnx.BatchStat))
        jaxops.nnx.apply_gradients(optimizer, model, gradients_of(model, optimizer, x), if_skipped=statistics)

    model, optimizer = with_optimizer()
    step(model, optimizer, X)
    mean = model.norm.mean[...]
    step(model, optimizer, X * np.inf)
    assert mean.all() and (model.norm.mean[...] == mean).all()
    assert model.dropout.rngs.count[...] == 2


def test_bad_arguments_change_nothing():
    model, optimizer = with_optimizer()
    gradients = gradients_of(model, optimizer)
    before = values(model, optimizer)
    with pytest.raises(ValueError, match="the model's own Variable 'norm/mean'"):
        jaxops.nnx.apply_gradients(optimizer, model, gradients, if_skipped=nnx.state(model, nnx.BatchStat))
    with pytest.raises(ValueError, match="got an entry 'mean'"):
        jaxops.nnx.apply_gradients(
            optimizer, model, gradients, if_skipped=nnx.state(Model().norm, nnx.BatchStat)
        )
    with pytest.raises(TypeError, match=r"must be an nnx\.Optimizer; got Model"):
        jaxops.nnx.apply_gradients(model, optimizer, gradients)
    with pytest.raises(TypeError, match=r"use jaxops\.nnx\.apply_gradients"):
        apply_gradients(optimizer, gradients, optimizer.opt_state, model)
    assert_same_tree(values(model, optimizer), before)
