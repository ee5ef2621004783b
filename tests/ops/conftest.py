import pytest

from tests.ops.subjects import SUBJECTS


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]
