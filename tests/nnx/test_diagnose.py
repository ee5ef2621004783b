"""`diagnose` on Flax NNX models."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxops
from tests.diagnose.support import X, blamed, line_of
from tests.diagnose.survey import Trial
from tests.nnx import planted
from tests.support import assert_same_tree


class Model(nnx.Module):
    def __init__(self, rngs):
        self.first, self.head = nnx.Linear(8, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.tied = self.head

    def __call__(self, x):
        z = self.first(x * 1e5)  # planted
        return jnp.square(self.tied(self.head(self.dropout(self.norm(z))))).mean()


def test_the_layer_is_named_and_the_modules_state_is_left_alone():
    model = Model(nnx.Rngs(0))

    def state():
        return jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))))

    before = state()
    report = jaxops.diagnose(lambda model, x: model(x), "c=f16")(model, X)
    assert blamed(report) == [("overflow", "forward", line_of(Model))]
    assert report.findings[0].parameter == "first/kernel" and report.error_after < 1e-3
    names = ["first/kernel", "head/bias", "head/kernel", "norm/bias", "norm/scale"]
    assert [each.name for each in report.parameters] == names
    assert_same_tree(state(), before)


@pytest.mark.slow
@pytest.mark.parametrize("case", planted.CASES, ids=str)
def test_a_planted_fault_and_its_twin(case):
    trial = Trial(case)
    assert not trial.failures, f"{trial}\n{trial.faulty}"
