"""Each planted fault is named first and fixed, and its healthy twin raises no alarm."""

import pytest

from tests.diagnose import models, planted, subtle
from tests.diagnose.survey import Trial


@pytest.mark.slow
@pytest.mark.parametrize("case", [*planted.CASES, *models.CASES], ids=str)
def test_a_planted_fault_and_its_twin(case):
    trial = Trial(case)
    assert not trial.failures, f"{trial}\n{trial.faulty}"


@pytest.mark.slow
@pytest.mark.parametrize("case", subtle.CASES, ids=str)
def test_a_subtle_fault_and_its_twin(case):
    """Near ties at ReLUs make the twin's error a matter of chance, so another diagnosis judges the fix."""
    trial = Trial(case)
    assert set(trial.failures) <= {"is_fixed"}, f"{trial}\n{trial.faulty}"
    fix = {"loss_scale": trial.faulty.loss_scale, "full_scopes": trial.faulty.full_scopes}
    assert trial.call.diagnose(trial.policy, **fix).is_healthy
