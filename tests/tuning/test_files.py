"""The default follows a tuning file, and says so. These files are written by hand."""

import json
import re
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.backends import devices
from jaxops.base import tuning_file
from tests.backends.pallas import targets
from tests.backends.pallas.programs import layer, step
from tests.constants import BF16, F32

X = jnp.ones((256, 128), BF16)


def entry(winner, sizes=(256, 128), stage="gated_forward", form="silu", doubted=(), **seconds):
    times = {"xla": 2.0, "ffi": 2.0} | seconds | {winner: 1.0}
    record = {"stage": stage, "dtype": "bfloat16", "form": form, "sizes": list(sizes)}
    return record | {"winner": winner, "seconds": times, "doubted": list(doubted)}


@pytest.fixture
def write(tmp_path):
    def write(*entries, name="tuned.json", **changes):
        record = tuning_file.origin(devices.description("cpu")) | {"entries": entries} | changes
        (tmp_path / name).write_text(json.dumps(record))
        return tmp_path / name

    return write


def row_of(x=X, op=jaxops.swiglu, **options):
    (row,) = jaxops.explain(op)(x, x, **options).kernels
    return row


def test_the_default_follows_the_file_and_explain_names_it(write):
    fn = jax.jit(jaxops.swiglu)
    assert row_of().implementation == "ffi" and "custom_call" in fn.lower(X, X).as_text()
    with jaxops.config(tuning=(path := write(entry("xla")))):
        assert (row_of().implementation, row_of().why) == ("xla", f"xla won in {path}")
        assert "custom_call" not in fn.lower(X, X).as_text()
        assert row_of(implementation="ffi").implementation == "ffi"
    with jaxops.config(tuning=str(write(entry("ffi")))):  # The same path, with other contents.
        assert row_of().why == f"ffi won in {path}" and "custom_call" in fn.lower(X, X).as_text()


def test_a_backward_and_autocast_follow_it_too(write):
    path = write(entry("xla"), entry("xla", stage="gated_backward"))
    loss = jaxops.autocast(lambda x: jaxops.swiglu(x, x).astype(F32).sum(), "c=bf16")
    for fn in (loss, cloudpickle.loads(cloudpickle.dumps(loss))):
        rows = jaxops.explain(jax.value_and_grad(jaxops.config(tuning=path)(fn)))(X).kernels
        assert [row.why for row in rows] == [f"xla won in {path}"] * 2


def test_the_nearest_size_and_form_decide(write):
    entries = entry("xla", (64, 64)), entry("ffi", (4096, 4096)), entry("xla", (4096, 4096), form="gelu")
    with jaxops.config(tuning=write(*entries)):
        for shape, winner in [((4, 32, 64), "xla"), ((8, 256, 2048), "ffi"), ((2**20, 8192), "ffi")]:
            assert row_of(jax.ShapeDtypeStruct(shape, BF16)).implementation == winner
        assert row_of(jax.ShapeDtypeStruct((2048, 2048), BF16), jaxops.geglu).implementation == "xla"


def test_it_overrules_a_doubt_only_with_a_timing_from_the_same_side_of_it(write):
    tiny = jnp.ones((8, 128), BF16)
    with jaxops.config(tuning=(path := write(entry("ffi", (16, 128))))):
        assert row_of(tiny).implementation == "xla" and f"{path} has timed nothing like" in row_of(tiny).why
    with jaxops.config(tuning=write(entry("ffi", (4, 64), doubted=["ffi"]))):
        assert row_of(tiny).implementation == "ffi"


def test_what_was_not_timed_keeps_the_built_in_choice(write):
    with jaxops.config(tuning=write(entry("xla"))):
        row = row_of(X.astype(F32))
        assert row.implementation == "ffi" and "has timed nothing like" in row.why
        assert row_of(X[:0]).implementation == "xla"


def test_a_second_kernel_can_win(write):
    fn, arguments = layer(128, 128, 128)
    with jaxops.config(tuning=write(entry("ffi:2", (128, 128, 128), "linear_forward", "gelu"))):
        assert "jaxops_linear_forward_epilogue" in jax.jit(fn).lower(*arguments).as_text()


def test_a_winner_that_cannot_run_a_call_gives_way_to_the_next(write):
    with jaxops.config(tuning=write(entry("pallas_gpu", ffi=1.5))):
        assert row_of().implementation == "ffi" and "pallas_gpu can't run here" in row_of().why
    with jax.enable_x64(), jaxops.config(tuning=write(entry("ffi"))):
        (row,) = jaxops.explain(jaxops.swiglu)(X, X.astype(np.float64)).kernels
        assert row.implementation == "xla" and "float64" in row.why


def test_an_exported_program_still_needs_no_jaxops(write):
    with jaxops.config(tuning=write(entry("ffi"))):
        assert "custom_call @jaxops" not in jax.export.export(jax.jit(jaxops.swiglu))(X, X).mlir_module()


@pytest.mark.parametrize("target", [targets.H100, targets.B200, targets.V5E], ids=["h100", "b200", "v5e"])
def test_it_turns_an_accelerators_kernels_on(write, target):
    if target[0] == "cuda" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU kernels need JAX 0.11.2")
    name, program = (
        "pallas_gpu" if target[0] == "cuda" else "pallas_tpu",
        step(jaxops.swiglu, *[(2048, 1024)] * 2),
    )
    assert "custom_call" not in targets.lowered(target, *program).as_text()
    with jaxops.config(tuning=write(entry(name), device=target[1].device_kind)):
        assert len(re.findall(r"custom_call @(mosaic|tpu)", targets.lowered(target, *program).as_text())) == 1


def test_the_environment_names_a_file_and_config_overrides_it(write, monkeypatch):
    monkeypatch.setenv("JAXOPS_TUNING", f" {write(entry('xla'))}\n")
    assert row_of().implementation == "xla"
    with jaxops.config(interpret=True):
        assert row_of().implementation == "xla"
    with jaxops.config(tuning=None):
        assert (row_of().implementation, row_of().why) == ("ffi", "")
    with jaxops.config(tuning=write(entry("ffi"), name="other.json")):
        assert "other.json" in row_of().why
    monkeypatch.setenv("JAXOPS_TUNING", "no-such-file.json")
    with pytest.raises(ValueError, match=r"no-such-file\.json"):
        jaxops.swiglu(X, X)


@pytest.mark.parametrize(
    "change", [{"device": "NVIDIA H200"}, {"jax": "0.4.1"}, {"jaxops": "0.0.1"}, {"format": 2, "entries": 7}]
)
def test_a_file_from_elsewhere_warns_and_is_ignored(write, change):
    name, value = next(iter(change.items()))
    path = write(entry("xla"), **change)
    message = re.escape(f"{path} is ignored: its {name} is {value!r}")
    with pytest.warns(RuntimeWarning, match=message), jaxops.config(tuning=path):
        row = row_of()
    assert row.implementation == "ffi" and re.search(message, row.why)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(write, encoding):
    path = write(entry("xla"))
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n").encode(encoding)
    )
    with warnings.catch_warnings(action="error"), jaxops.config(tuning=path):
        assert row_of().implementation == "xla"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"{}",
        b'{"format": "1"}',
        b'{"format": 1}',
        b'{"format": 1, "dev',
        b"\xff\x00\x80",
        b"[" * 10**5,
    ],
    ids=lambda content: repr(content[:16]),
)
def test_a_broken_file_is_named(tmp_path, content):
    (path := tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        jaxops.config(tuning=path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("winner", "fif"),
        ("sizes", [1, "2"]),
        ("sizes", [-1]),
        ("seconds", {"ffi": 1}),
        ("stage", None),
        ("doubted", [[]]),
    ],
)
def test_a_broken_entry_is_shown(write, name, value):
    path = write(entry("ffi") | {name: value})
    with pytest.raises(
        ValueError, match=f"{re.escape(str(path))}.*'{name}' can't be {re.escape(repr(value))}"
    ):
        jaxops.config(tuning=path)


def test_what_is_no_file(tmp_path):
    for path in (tmp_path, tmp_path / "missing.json"):
        with pytest.raises(ValueError, match=re.escape(str(path))):
            jaxops.config(tuning=path)
    with pytest.raises(TypeError, match="got True"):
        jaxops.config(tuning=True)
