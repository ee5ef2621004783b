"""What isn't finite in float32 is the model's own fault."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.diagnose.support import W, X, line_of


def negative_logarithm(w, x):
    scores = jnp.where(jnp.tri(16, 8, dtype=bool), x @ w, -jnp.inf)
    y = jnp.log(jax.nn.softmax(scores) - 0.1)  # planted
    return (y @ w).sum()


def root_of_zero(w, x):
    h = jnp.square(x @ w * 0)
    return jnp.sqrt(h).sum()  # planted


def growing(w, x):
    def step(h, _):
        h = h * 1e10  # planted
        return h + 1, None

    return lax.scan(step, x @ w, length=6)[0].sum()


@pytest.mark.parametrize(
    ("loss", "direction", "steps"),
    [(negative_logarithm, "forward", ()), (root_of_zero, "backward", ()), (growing, "forward", (3,))],
)
def test_its_line_is_named_and_nothing_is_blamed_on_precision(loss, direction, steps):
    report = jaxops.diagnose(loss, "c=f16")(W, X)
    fault = report.own_fault
    assert (fault.source, fault.direction, fault.steps) == (line_of(loss), direction, steps)
    assert (report.findings, report.full_scopes, report.is_healthy) == ([], [], False)
    assert "float32" in str(report) and "own fault" in report.verdict and "# planted" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["error"] is None


@pytest.mark.parametrize(("value", "words"), [(np.nan, "batch/x holds NaN"), (np.inf, "an inf in batch/x")])
def test_a_bad_argument_is_named(value, words):
    report = jaxops.diagnose(lambda w, batch: (batch["x"] @ w).sum(), "c=bf16")(
        W, {"x": X.at[3, 3].set(value)}
    )
    assert report.own_fault.detail.endswith(words)
