"""A training run on given gradients, by either way of taking a step."""

import jax
import jax.numpy as jnp
import optax

from jaxops.optim import apply_gradients, mixed_precision
from tests.constants import BF16, F16, F32
from tests.support import normal


def update_then_apply(optimizer, gradients, state, params, **extra):
    updates, state = optimizer.update(gradients, state, params, **extra)
    return optax.apply_updates(params, updates), state


FORMS = {"update": update_then_apply, "apply_gradients": apply_gradients}


class Run:
    """Feeds true gradients, scaled as a scaled loss would scale them."""

    def __init__(self, form, params, optimizer, **options):
        self.optimizer = mixed_precision(optimizer, **options)
        self.params, self.state = params, self.optimizer.init(params)

        def step(params, state, gradients):
            return form(self.optimizer, state.loss_scale.scale(gradients), state, params)

        self._step = jax.jit(step)

    def step(self, *values):
        for value in values:
            gradients = jax.tree.map(lambda p, value=value: jnp.full(p.shape, value, F32), self.params)
            self.params, self.state = self._step(self.params, self.state, gradients)
        return self


def mixed_params():
    return {"half": normal(0, (5,), BF16), "small": normal(1, (3,), F16), "full": normal(2, (2, 2), F32)}
