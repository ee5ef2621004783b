import pytest

from tests.optim.support import FORMS


@pytest.fixture(params=FORMS.values(), ids=FORMS)
def form(request):
    return request.param
