import pytest


@pytest.fixture
def implementation(implementation):
    if implementation.startswith("pallas"):
        pytest.skip("XLA runs the cross-entropy on accelerators")
    return implementation
