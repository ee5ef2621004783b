"""`python -m jaxops tune`, on small arrays. No test depends on which kernel is really faster."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.__main__ import main
from jaxops.ops.dropout import cpu
from jaxops.ops.dropout.stages import Drop
from jaxops.ops.specs.samples import SampleSizes
from jaxops.tuning import plan, run, trial
from jaxops.tuning.passes import passes_of
from tests.constants import BF16
from tests.support import normal

X = jnp.ones((64, 128), BF16)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(plan, "_CPU_SHAPES", {2: [X.shape], 3: [(32, 64, 128)], 4: [(1, 32, 2, 16)]})
    monkeypatch.setattr(run, "LARGE", SampleSizes((32, 128), (19, 128), (5, 77), 32, 7))
    monkeypatch.setattr(trial, "_SECONDS", 0)
    monkeypatch.setattr("jaxops.__main__.keep_freed_memory", lambda: None)  # It would outlast the test.
    yield
    jax.clear_caches()


def tuned(tmp_path, *more, op="dropout"):
    path = tmp_path / "tuned.json"
    return main(["tune", "--output", str(path), "--ops", op, "--dtypes", "BFloat16", *more]), path


def dropout_row(path):
    with jaxops.config(tuning=path):
        (row,) = jaxops.explain(jaxops.dropout)(X, 0.1, key=jax.random.key(0)).kernels
    return row


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[] if op == "gated" else pytest.mark.long) for op in plan.tuned_specs()]
)
def test_every_stage_with_a_kernel_is_timed_beside_xla(tmp_path, capsys, op):
    code, path = tuned(tmp_path, op=op)
    record = json.loads(path.read_text())
    assert code == 0 and record["format"] == 1 and f"1/1] {op}" in capsys.readouterr().out
    assert record["entries"] or op == "concatenate"
    for entry in record["entries"]:
        assert {"xla", "ffi"} <= set(entry["seconds"]) and min(entry["seconds"].values()) > 0
        assert entry["seconds"][entry["winner"]] <= 1.031 * min(entry["seconds"].values()) + 10e-6
    jaxops.config(tuning=path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("first", "second", "ffi", "winner"),
    [
        (0.9, 0.9, 1, "xla"),
        (0.99, 0.99, 1, "ffi"),
        (1.1, 1.1, 1, "ffi"),
        (0.5, 1.1, 1, "ffi"),
        (2.2e-5, 2.2e-5, 3e-5, "ffi"),
        (1e-5, 1e-5, 3e-5, "xla"),
    ],
    ids=["faster", "tie", "slower", "lucky once", "within the jitter", "past the jitter"],
)
def test_only_a_clear_win_overrules_the_built_in_choice(tmp_path, monkeypatch, first, second, ffi, winner):
    monkeypatch.setattr(
        trial, "_timed", lambda steps, length=1: {("xla",): first if length == 1 else second, ("ffi",): ffi}
    )
    _, path = tuned(tmp_path)
    assert (dropout_row(path).implementation, dropout_row(path).why) == (winner, f"{winner} won in {path}")


def test_two_passes_change_together_where_either_alone_would_lose(tmp_path, monkeypatch):
    seconds = {("xla", "ffi"): 4, ("ffi", "xla"): 3, ("ffi", "ffi"): 2, ("xla", "xla"): 1}
    monkeypatch.setattr(
        trial, "_timed", lambda steps, length=1: {name: seconds[step.args] for name, step in steps.items()}
    )
    _, path = tuned(tmp_path, op="rms_norm")
    entries = json.loads(path.read_text())["entries"]
    assert [(entry["stage"], entry["winner"], entry["seconds"]) for entry in entries] == [
        ("rms_norm_forward", "xla", {"xla": 1, "ffi": 3}),
        ("rms_norm_backward", "xla", {"xla": 1, "ffi": 4}),
    ]


def test_the_second_timing_is_of_challengers_alone_and_the_rest_follow_its_drift(monkeypatch):
    first, entered = {"built in": 2, "lucky": 1, "better": 1.5, "slow": 3}, []
    final = {"built in": 4, "lucky": 5, "better": 3}

    def timed(steps, length=1):
        entered.append(set(steps))
        return first if length == 1 else final

    monkeypatch.setattr(trial, "_timed", timed)
    assert trial._contest(dict.fromkeys(first), "built in") == ("better", final | {"slow": 6})
    assert entered == [set(first), set(final)]


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_a_norm_is_tuned_with_the_residual_sum_that_fusion_gives_it(op):
    (benchmark,) = (each for each in plan.tuned_specs()[op].timed.values() if each.is_tuned)
    assert "residual" in benchmark.sample(np.dtype(BF16), 4, 8).options["given"]
    assert not benchmark.joins_stream


def _slightly_wrong(x, out):
    return out * 1.02


def _wrong_when_large(x, out):
    return out * (1 + (x.shape == X.shape))


def _not_compiling_when_large(x, out):
    if x.shape == X.shape:
        raise NotImplementedError("too large")
    return out


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (_slightly_wrong, "out "),
        (_wrong_when_large, "differs from XLA"),
        (_not_compiling_when_large, "too large"),
    ],
)
def test_a_kernel_that_fails_never_wins(tmp_path, monkeypatch, capsys, fault, why):
    (kernel,) = cpu.KERNELS[Drop]

    def faulty(stage, operands):
        return {"out": fault(operands["x"], kernel.run(stage, operands)["out"])}

    monkeypatch.setitem(cpu.KERNELS, Drop, (dataclasses.replace(kernel, run=faulty),))
    monkeypatch.setattr(
        trial, "_timed", lambda steps, length=1: {name: 1 + (name == ("xla",)) for name in steps}
    )
    jax.clear_caches()
    code, path = tuned(tmp_path)
    assert code == 1 and dropout_row(path).implementation == "xla"
    assert any(
        line.startswith("FAIL ffi on dropout") and why in line
        for line in capsys.readouterr().out.splitlines()
    )


def test_with_no_time_an_earlier_file_is_kept(tmp_path, capsys):
    (tmp_path / "tuned.json").write_text("earlier")
    code, path = tuned(tmp_path, "--seconds", "1e-9")
    assert code == 1 and path.read_text() == "earlier"
    assert "raise --seconds: dropout bfloat16" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", [["--output", "no/such/folder.json"], ["--seconds", "nan"], ["--ops", "liner"]]
)
def test_bad_flags_are_refused_at_once(tmp_path, capsys, flags):
    with pytest.raises(SystemExit):
        tuned(tmp_path, *flags)
    assert flags[1] in capsys.readouterr().err


def test_separate_passes_keep_what_a_step_keeps_and_copy_no_operand():
    x, w, dout = (normal(seed, (8, 8), np.float32) for seed in range(3))
    arguments = [x, w], {}
    passes = passes_of(lambda x, w: jnp.exp(x @ w), arguments)
    (out,), kept = jax.jit(passes.forward)(arguments)
    np.testing.assert_array_equal(kept, [out])
    dx, dw = jax.jit(passes.backward)(arguments, kept, [dout])
    dz = np.asarray(out, float) * np.asarray(dout, float)
    for found, exact in ((dx, dz @ np.asarray(w, float).T), (dw, np.asarray(x, float).T @ dz)):
        assert np.linalg.norm(found - exact) < 1e-6 * np.linalg.norm(exact)
