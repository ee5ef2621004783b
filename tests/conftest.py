import contextlib
import functools
import gc
import os
import tempfile

import hypothesis
import jax
import pytest

import jaxops
from jaxops.backends.native import cpu, cuda
from jaxops.base import compat
from tests.covering import left_out

jax.config.update("jax_num_cpu_devices", 4)
# The default choice of kernel depends on the CPU. ops/linear/test_xla_products.py covers the other one.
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
# For the quick tests, and for the Pallas interpreters, which take seconds over each example.
hypothesis.settings.register_profile(
    "few",
    hypothesis.settings.get_profile("seeded"),
    max_examples=10,
    # Most drawn mixes of dtypes have a float16, which the TPU kernels refuse.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.filter_too_much,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")


PALLAS = [pytest.param(name, marks=pytest.mark.accelerator) for name in ("pallas_gpu", "pallas_tpu")]
IS_ON_CPU = jax.default_backend() == "cpu"
NATIVE = cpu.instruction_sets() if IS_ON_CPU else ["cuda"] * cuda.is_built()
# What some kernels refuse by design, by a part of their tests' names.
REFUSALS = {"pallas_tpu": "the TPU kernels have no float16", "ffi-cuda": "it has no ffi kernel for cuda"}


@pytest.fixture(params=["xla", *(f"ffi-{name}" for name in NATIVE), *PALLAS])
def implementation(request):
    """Every implementation, and every instruction set that this CPU has. Pallas is interpreted on a CPU."""
    name, _, instruction_set = request.param.partition("-")
    if name == "pallas_gpu" and (why := compat.why_no_mosaic_gpu()):
        pytest.skip(why)
    if not IS_ON_CPU:
        # By default an accelerator rounds the factors of a float32 product, as to TF32.
        with jax.default_matmul_precision("highest"):
            yield name
        return
    before = cpu.instruction_set()
    cpu.use_instruction_set(instruction_set or before)
    with jaxops.config(interpret=name.startswith("pallas")):
        yield name
    cpu.use_instruction_set(before)


@pytest.fixture(autouse=True)
def optimisation_level(request):
    """LLVM's optimisations would take much of the time of tests that compile many tiny programs."""
    is_wanted = any(map(request.node.get_closest_marker, ("optimised", "slow", "pretrained")))
    jax.config.update("jax_disable_most_optimizations", IS_ON_CPU and not is_wanted)


STRENGTHS = {"values": 1, "pairs": 2, "all": None}


def pytest_addoption(parser):
    parser.addoption(
        "--cover",
        choices=STRENGTHS,
        default="all",
        help="run cases until each of a test's values, or pairs of values, has occurred (default: all cases)",
    )
    parser.addoption("--programs", type=int, default=120, help="how many generated programs to fuse")


def pytest_configure(config):
    """Workers and the scripts that tests start share compiled programs, for the length of one run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="jaxops-tests-")
        config.add_cleanup(folder.cleanup)
        for name, value in {
            "jax_compilation_cache_dir": folder.name,
            "jax_persistent_cache_min_compile_time_secs": 0,
        }.items():
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin on the other worker's core.


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("many_tiles") and "pallas_gpu" in item.name and IS_ON_CPU:
            item.add_marker("slow")
        if item.path.name == "loops.md":
            item.add_marker("long")
        if isinstance(item, pytest.DoctestItem):  # An example must run alone, without its module's imports.
            item.dtest.globs = {"__name__": "__main__"}
    yield  # Markers and -k have their say first.
    if strength := STRENGTHS[config.getoption("cover")]:
        dropped = left_out(items, strength)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would keep walking through all that is imported."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Leaves out the cases that a kernel refuses by design."""
    refusal = next((why for name, why in REFUSALS.items() if name in item.name), None)
    if refusal is None:
        return (yield)
    if "pallas_tpu" in item.name and hypothesis.is_hypothesis_test(item.obj):
        example = item.obj.hypothesis.inner_test

        @functools.wraps(example)
        def unless_refused(*args, **kwargs):
            with _instead_of(refusal, hypothesis.reject):
                example(*args, **kwargs)

        item.obj.hypothesis.inner_test = unless_refused
    with _instead_of(refusal, lambda: pytest.skip(refusal)):
        return (yield)


@contextlib.contextmanager
def _instead_of(refusal, leave_out):
    try:
        yield
    except ValueError as error:
        if refusal not in str(error):
            raise
        leave_out()
