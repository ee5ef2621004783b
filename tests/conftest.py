import os

import hypothesis
import jax
import pytest

from jaxops.kernels.ffi import library

jax.config.update("jax_num_cpu_devices", 4)
# The default choice of kernel depends on the CPU. test_xla_products.py covers the other one.
os.environ["JAXOPS_CPU_BF16_PRODUCTS"] = "ffi"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    # The fixtures only choose an implementation, and hold no state between examples.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["xla", *(f"ffi-{name}" for name in library.instruction_sets())])
def implementation(request):
    """Every implementation, and every instruction set that this CPU has."""
    name, _, instruction_set = request.param.partition("-")
    before = library.instruction_set()
    library.use_instruction_set(instruction_set or before)
    yield name
    library.use_instruction_set(before)


@pytest.fixture
def quick_compilation():
    """Skips LLVM's optimisations, which take much of the time of tests that compile many tiny programs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
