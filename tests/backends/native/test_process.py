"""What only shows in a process of its own: loading, the environment, threads, and the programs we ship."""

import os
import re

import pytest

from jaxops.backends.native import cpu
from tests.support import run_python


def output(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_starts_no_back_end():
    # Starting this platform would raise.
    code = "import jaxops; print(jaxops.get_policy('c=bf16'))"
    assert output("-c", code, JAX_PLATFORMS="absent") == "p=full,c=bf16,o=bf16\n"


@pytest.mark.long
def test_an_instruction_set_can_be_forced():
    code = "from jaxops.backends.native import cpu; print(cpu.instruction_set())"
    assert output("-c", code, JAXOPS_CPU_ISA="") == cpu.instruction_sets()[0] + "\n"
    assert output("-c", code, JAXOPS_CPU_ISA=" Baseline\r") == "baseline\n"
    assert re.search(
        "JAXOPS_CPU_ISA must be one of .*'baseline'; got 'mmx'",
        run_python("-c", code, JAXOPS_CPU_ISA="mmx").stderr,
    )


STORE = """
import pickle, sys, jax, jax.numpy as jnp, jaxops
from jax.experimental import serialize_executable
x = jnp.full(4096, 20.0)
if sys.argv[2] == "store":
    compiled = jax.jit(jaxops.swiglu).lower(x, x).compile()
    assert "jaxops_gated_forward" in compiled.as_text()
    pickle.dump(serialize_executable.serialize(compiled), open(sys.argv[1], "wb"))
else:
    print(serialize_executable.deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))(x, x)[-1])
"""


@pytest.mark.long
def test_a_stored_executable_runs_in_a_new_process(tmp_path):
    assert [output("-c", STORE, tmp_path / "stored", step) for step in ("store", "load")] == ["", "400.0\n"]


NAMED_LATE = """
import os, shutil, sys, jax.numpy as jnp, jaxops
from jaxops.backends.native import cpu
shutil.copy(cpu._LOADER.path(), sys.argv[1])
os.environ["JAXOPS_LIBRARY"] = sys.argv[2]
print(jaxops.swiglu(jnp.full(8, 20.0), jnp.full(8, 20.0), implementation="ffi")[0])
"""


@pytest.mark.long
def test_a_library_may_be_named_after_the_import(tmp_path):
    assert output("-c", NAMED_LATE, tmp_path / "copy.so", tmp_path / "copy.so") == "400.0\n"
    assert "missing.so" in run_python("-c", NAMED_LATE, tmp_path / "copy.so", tmp_path / "missing.so").stderr


WITHOUT_THE_LIBRARY = """
import warnings, jax.numpy as jnp, jaxops
x = jnp.ones((2, 2))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jaxops.linear(x, x, implementation="xla")
    assert not caught
    assert jaxops.linear(x, x).sum() == 8 and jaxops.linear(x, x, x[0]).sum() == 12
    assert "unavailable" in jaxops.explain(jaxops.linear)(x, x).kernels[0].why
(warning,) = caught
print(warning.message)
try:
    jaxops.linear(x, x, implementation="ffi")
except ValueError as error:
    print(error)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("import os; os.environ['JAXOPS_LIBRARY'] = 'absent.so'", "absent.so"),
        (
            "from jaxops.backends.native import loader; loader._INTERFACE_VERSION = 0",
            "another version of jaxops",
        ),
        ("import jax, jaxlib.version; jaxlib.version.__version__ = '0.9.0'", "or newer, and this is 0.9.0"),
    ],
)
def test_without_a_usable_library_the_default_warns_once_and_ffi_raises(setup, cause):
    warning, error = output("-c", setup + WITHOUT_THE_LIBRARY).splitlines()
    for message in (warning, error):
        assert cause in message
        assert "Install a C++17 compiler" in message


CONCURRENT_CALLS = """
import concurrent.futures, hashlib, os, sys
if sys.argv[1] == "one":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpy as np, jaxops
jax.config.update("jax_num_cpu_devices", 16 if sys.argv[1] == "many" else 1)  # XLA has a thread for each.

rng = np.random.default_rng(0)
xs = [jnp.asarray(rng.normal(size=(2100, 96)), jnp.float32) for _ in range(8)]
w = jnp.asarray(rng.normal(size=(96, 96)) / 10, jnp.float32)

def chain(x, w):
    layer = lambda x: jaxops.linear(x, w, w[0], activation="gelu", implementation="ffi")
    out, pullback = jax.vjp(lambda x: layer(-layer(x)), x)
    return pullback(out)[0], jaxops.linear_grad(out, x, w, implementation="ffi")

chains = jax.jit(lambda xs, w: [chain(x, w) for x in xs])

def digest(_):
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(chains(xs, w)))).hexdigest()

with concurrent.futures.ThreadPoolExecutor(6) as pool:
    print(*set(pool.map(digest, range(18))))
"""


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to restrict a process to one core")
def test_concurrent_calls_finish_with_the_same_bits_at_any_thread_count():
    digests = [output("-c", CONCURRENT_CALLS, threads).split() for threads in ("one", "default", "many")]
    assert digests == [digests[0][:1]] * 3


@pytest.mark.long
def test_the_accuracy_table_shows_no_elementwise_result_off():
    rows = [line.split(" | ") for line in output("-m", "bench.accuracy").splitlines()[2:]]
    assert {row[2] for row in rows if "linear" not in row[0]} == {"0 / 0"}
