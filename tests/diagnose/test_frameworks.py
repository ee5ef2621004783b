"""`diagnose` on Flax Linen and Equinox models."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.diagnose import frameworks
from tests.diagnose.frameworks import drawn, eqx, nn
from tests.diagnose.support import X, line_of
from tests.diagnose.survey import Draw, Trial


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        for gain in (1, 1e5, 1):
            x = jnp.tanh(nn.Dense(8)(x * gain) / gain)  # planted
        return x.sum()


def test_a_linen_module_is_named_and_is_all_that_the_fix_keeps():
    params = drawn(Draw(0), jax.eval_shape(Linen().init, jax.random.key(0), X))
    report = jaxops.diagnose(Linen().apply, "c=f16")(params, X)
    assert [(each.source, each.scope) for each in report.findings] == [(line_of(Linen), "Linen/Dense_1")]
    assert report.full_scopes == ["^Linen/Dense_1$"] and report.error_after < 1e-3


def test_an_equinox_layer_is_named():
    def loss(model, x):
        return jnp.tanh(jax.vmap(model)(x * 1e5) / 1e5).sum()  # planted

    model = eqx.nn.MLP(8, 4, 8, 0, final_activation=jax.nn.relu, key=jax.random.key(0))
    report = jaxops.diagnose(loss, "c=f16")(model, X)
    assert [(each.source, each.parameter) for each in report.findings] == [(line_of(loss), "layers/0/weight")]
    assert report.error_after < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", frameworks.CASES, ids=str)
def test_a_planted_fault_and_its_twin(case):
    trial = Trial(case)
    assert not trial.failures, f"{trial}\n{trial.faulty}"
