"""Each bound passes what is right, and fails what is nearly right."""

import numpy as np
import pytest

from jaxops.ops.specs import bounds
from tests.constants import BF16, F32

EXACT = np.random.default_rng(0).standard_normal((400, 500))
ONES = np.array([256, *[1] * 30, 2], np.float64)


@pytest.mark.parametrize(
    ("bound", "right", "wrong"),
    [
        (bounds.elementwise(EXACT, BF16), EXACT.astype(BF16), (EXACT * (1 + 2**-12)).astype(BF16)),
        (bounds.elementwise(EXACT, BF16), EXACT.astype(BF16), EXACT.astype(F32)),
        (bounds.elementwise(EXACT, F32), (EXACT * (1 + 2e-5)).astype(F32), (EXACT * (1 + 4e-5)).astype(F32)),
        (bounds.summed(ONES, (), BF16), np.array(288, BF16), np.array(286, BF16)),
        (bounds.summed(ONES, (), BF16), np.array(288, BF16), np.array(np.nan, BF16)),
        *(
            (
                bounds.product(EXACT, BF16, BF16),
                EXACT.astype(BF16),
                np.where(EXACT[7, 7] == EXACT, value, EXACT).astype(BF16),
            )
            for value in (EXACT[7, 7] + 0.5, np.nan, np.inf)
        ),
        (
            bounds.product(np.array([1, np.inf]), F32, F32),
            np.array([1, np.nan], F32),
            np.array([1, 3e38], F32),
        ),
    ],
)
@np.errstate(all="ignore")
def test_bounds(bound, right, wrong):
    bound(right)
    with pytest.raises(AssertionError):
        bound(wrong)
