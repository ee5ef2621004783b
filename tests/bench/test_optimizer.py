"""The optimizer's benchmark compares forms that take the same step."""

import numpy as np
import pytest

from bench import optimizer
from jaxops.ops.specs.float64 import f64


@pytest.mark.parametrize("form", optimizer.FORMS)
def test_each_form_takes_adamws_first_step(form):
    run, _ = optimizer.compiled(form, "float32", side=4)
    w, gradient = np.random.default_rng(0).standard_normal((2, optimizer.ARRAYS, 4, 4), np.float32)
    np.testing.assert_allclose(f64(np.stack(run())), w - 1e-3 * (np.sign(gradient) + 1e-4 * w), atol=1e-6)
