import pytest


@pytest.fixture
def implementation(implementation):
    if implementation.startswith("pallas"):
        pytest.skip("test_borrowed.py covers the accelerators")
    return implementation
