"""The benchmark's checks and arithmetic. No test here depends on how long anything takes."""

import dataclasses
import json
import re

import jax
import pytest

import jaxops
from bench import contest, limits, options, suites
from bench.results import Result, Row, summary
from jaxops.tuning.timing import Timing
from tests.support import run_python

RULES = contest.Rules(seconds=0, rounds=1, calls=2, implementations=(), torch_modes=())
LIMITS = limits.Limits({"bfloat16": 1e9}, 1e9)


def test_a_contender_without_its_gradient_is_reported_and_not_timed():
    case = suites.case("multiply-row", "bfloat16", (64, 128))
    lazy = dataclasses.replace(case, ours=lambda x, y: jaxops.multiply(x, jax.lax.stop_gradient(y)))
    row = contest.hold(lazy, RULES, LIMITS)
    assert list(row.results) == ["jax"]
    assert "FAILED: jaxops: WrongResultError: gradient 2 is off by 1.0e+00" in str(row)


def test_named_implementations_are_entered_or_explained():
    rules = dataclasses.replace(RULES, implementations=("xla", "ffi", "pallas_tpu"))
    row = contest.hold(suites.case("swiglu", "bfloat16", (64, 128)), rules, LIMITS)
    assert {name: result.ran for name, result in row.results.items()} == {
        "jaxops": "ffi",
        "xla": "xla",
        "jax": "",
    }
    assert row.skipped["ffi"] == "it is what the default chose"
    assert row.skipped["pallas_tpu"].startswith("it runs on tpu")


def test_limits():
    shape = (10, 100)
    arrays = {"swiglu": 8, "multiply-row": 5.3, "dropout": 4}
    assert {op: suites.case(op, "bfloat16", shape).traffic / 2000 for op in arrays} == arrays
    assert LIMITS.seconds(suites.case("linear", "bfloat16", (100, 100, 100))) == 6e-3
    assert limits.Limits({}, 1e9).seconds(suites.case("linear", "bfloat16", (1, 1, 1))) is None


def test_ratios():
    times = {"jaxops": 2, "xla": 1, "jax": 6, "torch": 3}
    results = {name: Result(Timing(time, 0), name in ("jax", "torch")) for name, time in times.items()}
    row = Row("op", "1x1", "float32", 1, [], results, {}, {})
    assert (row.ratio("jax"), row.fastest_peer, row.share_of_limit) == (3, "torch", 0.5)
    assert row.behind_best == 1 and "Rows within 5% of the best implementation: 0 of 1" in summary([row])
    assert re.search(r"50% .* 3.00x +1.50x .* xla 0.50x, torch 1.50x$", str(row))


@pytest.mark.parametrize(
    "arguments",
    [
        "--shapes 4x0",
        "--seconds nan",
        "--rounds 0",
        "--json absent/a.json",
        "--plot a.txt",
        "--ops linear --shapes 4x4",
    ],
)
def test_bad_options(capsys, arguments):
    with pytest.raises(SystemExit):
        options.parse(None, arguments.split())
    assert arguments.split()[1] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_an_output_that_cant_be_written_is_refused_before_any_timing(capsys, monkeypatch, tmp_path, flag):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # Permissions don't stop root.
    with pytest.raises(SystemExit):
        options.parse(None, [flag, str(tmp_path / "figures.svg")])
    assert re.search("a file that can be written.*figures.svg", capsys.readouterr().err)


@pytest.mark.long
def test_the_benchmark_runs(tmp_path):
    path = tmp_path / "figures.json"
    flags = "--ops linear+gelu dropout --dtypes float16 --seconds 0 --no-torch --malloc both"
    result = run_python(
        "-m", "bench", "--shapes", "40 X 50x60", "64,128", *flags.split(), "--json", str(path)
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"linear\+gelu +40x50x60 +float16 +ffi .* [\d.]+x", result.stdout)
    records = json.loads(path.read_text())
    assert [(record["malloc"], len(record["rows"])) for record in records] == [("keep", 2), ("default", 2)]
