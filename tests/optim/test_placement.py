"""`mixed_precision` combined with Optax's wrappers is right, or `apply_gradients` says which order is."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxops.ops.specs.float64 import f64
from jaxops.optim import apply_gradients, mixed_precision
from tests.constants import BF16, F32
from tests.optim.support import Run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SGD, CLIP = optax.sgd(0.25), optax.clip_by_global_norm(1.0)
static, dynamic = (functools.partial(mixed_precision, loss_scale=scale) for scale in (1024, "dynamic"))


def first_step(form, optimizer, dtype=BF16, scale=1024, wrap=lambda params: params):
    params = {"a": jnp.ones(1, dtype), "b": jnp.ones(1, dtype)}
    gradients = jax.tree.map(lambda p: scale * 0.5 * p, params)
    return jax.jit(functools.partial(form, optimizer))(gradients, optimizer.init(wrap(params)), wrap(params))[
        0
    ]


IN_CHAIN = "mixed_precision(optax.chain("
WRONG = {
    "clipping": (optax.chain(CLIP, static(SGD)), IN_CHAIN),
    "clipping values": (optax.chain(optax.scale(1.0), optax.clip(1.0), dynamic(SGD)), IN_CHAIN),
    "named": (optax.named_chain(("clip", CLIP), ("ours", dynamic(SGD))), IN_CHAIN),
    "nested": (optax.chain(CLIP, optax.masked(optax.chain(static(SGD)), True)), IN_CHAIN),
    "decay": (optax.chain(optax.add_decayed_weights(0.1), static(SGD)), IN_CHAIN),
    "clipping in a chain of its own": (
        optax.chain(optax.chain(optax.scale(2.0), CLIP), static(SGD)),
        IN_CHAIN,
    ),
    "momentum": (optax.chain(optax.trace(0.9), dynamic(SGD)), IN_CHAIN),
    "MultiSteps": (optax.MultiSteps(dynamic(SGD), 2), "mixed_precision(optimizer, every=k)"),
    "apply_if_finite": (optax.apply_if_finite(dynamic(SGD), 3), "skips those steps itself"),
}


@pytest.mark.parametrize(("optimizer", "remedy"), WRONG.values(), ids=WRONG)
def test_an_order_that_gives_wrong_steps_raises(optimizer, remedy):
    with pytest.raises(ValueError, match="must be outermost.*" + re.escape(remedy)):
        first_step(apply_gradients, optimizer)


def test_lookahead_around_it_raises_if_it_would_round(form):
    optimizer, pair = optax.lookahead(static(SGD), 1, 0.5), optax.LookaheadParams.init_synced
    assert first_step(form, optimizer, F32, wrap=pair).slow["a"].item() == 1 - 0.0625
    with pytest.raises(ValueError, match=re.escape("mixed_precision(optax.lookahead(")):
        first_step(apply_gradients, optimizer, wrap=pair)


def test_orders_that_may_go_wrong_warn():
    with pytest.warns(RuntimeWarning, match=re.escape(IN_CHAIN)):
        assert (
            first_step(apply_gradients, optax.chain(static(SGD), optax.scale(0.5)))["a"].item() == 1 - 0.0625
        )
    with pytest.warns(RuntimeWarning, match="every=k"):
        assert first_step(apply_gradients, optax.MultiSteps(static(SGD), 1))["a"].item() == 1 - 0.125


ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}
RIGHT = {
    "alone in a chain": (optax.chain(static(SGD)), {}),
    "clipping without a scale": (optax.chain(CLIP, mixed_precision(SGD)), {"scale": 1}),
    "clipping with a scale of 1": (optax.chain(CLIP, mixed_precision(SGD, loss_scale=1)), {"scale": 1}),
    "after a mask and a factor": (optax.chain(optax.freeze(ONLY_B), optax.scale(1.0), static(SGD)), {}),
    "before a factor, in float32": (optax.chain(static(SGD), optax.scale(1.0)), {"dtype": F32}),
    "one for each part": (optax.chain(*(optax.masked(static(SGD), mask) for mask in (ONLY_A, ONLY_B))), {}),
    "partition": (optax.partition({True: static(SGD), False: optax.set_to_zero()}, ONLY_A), {}),
    "in a conditional": (optax.conditionally_transform(static(SGD), lambda step: step >= 0), {"dtype": F32}),
    "hyperparameters": (optax.inject_hyperparams(lambda rate: static(optax.sgd(rate)))(0.25), {}),
}


@pytest.mark.parametrize(("optimizer", "options"), RIGHT.values(), ids=RIGHT)
def test_harmless_orders_pass_in_silence(form, optimizer, options):
    assert first_step(form, optimizer, **options)["a"].item() == 1 - 0.125


def test_multisteps_inside_accumulates_across_an_overflow(form):
    run = Run(form, jnp.zeros(1, BF16), optax.MultiSteps(SGD, 2), loss_scale="dynamic")
    assert [run.step(value).params.item() for value in (2.0, np.inf, 6.0, 8.0, 8.0)] == [0, 0, -1, -1, -3]


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"frozen": "^idle"}], ids=str)
def test_lookahead_inside_follows_float32(form, options):
    plain = optax.lookahead(optax.adam(1e-3), 3, 0.5)
    optimizer, wide = static(plain, **options), optax.LookaheadParams.init_synced(jnp.ones(1))
    params = optax.LookaheadParams.init_synced({"w": jnp.ones(1, BF16), "idle": jnp.ones(1)})
    state, plain_state = optimizer.init(params), plain.init(wide)
    step = jax.jit(functools.partial(form, optimizer))
    for _ in range(7):
        updates, plain_state = plain.update(jnp.ones(1), plain_state, wide)
        wide = optax.apply_updates(wide, updates)
        for _ in range(options.get("every", 1)):
            params, state = step(jax.tree.map(lambda p: jnp.full_like(p, 1024), params.fast), state, params)
    np.testing.assert_allclose([part["w"] for part in state.master], wide, rtol=1e-6)
    np.testing.assert_allclose([f64(part["w"]) for part in params], wide, rtol=2**-8)
