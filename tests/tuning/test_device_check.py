"""`python -m jaxops check` passes right kernels, and fails wrong ones."""

import dataclasses
import importlib
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.__main__ import main
from jaxops.ops.dropout.stages import Drop
from jaxops.ops.gated.stages import GluBackward
from jaxops.ops.linear.stages import LinearBackward
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.samples import SampleSizes
from jaxops.tuning.device_check import table
from tests.support import run_python


@pytest.fixture
def check(monkeypatch, capsys):
    def run(op, *implementations):
        status = main(["check", "--ops", op, "--dtypes", "bfloat16", "--implementations", *implementations])
        return status, capsys.readouterr().out

    monkeypatch.setattr(table, "LARGE", SampleSizes((64, 128), (67, 64), (9, 35), 32, 7))
    yield run
    jax.clear_caches()


def spoil(monkeypatch, stage, result, change):
    kernels = importlib.import_module(f"{stage.family}.cpu").KERNELS
    kernel = kernels[stage][0]

    def run(stage, operands):
        results = kernel.run(stage, operands)
        return results | {result: change(results[result])}

    monkeypatch.setitem(kernels, stage, (dataclasses.replace(kernel, run=run),))


def test_a_skip_has_its_reason_and_is_no_pass(check):
    status, printed = check("dropout", "ffi", "pallas_tpu")
    assert status == 0
    assert re.search(r"dropout +pass 2/2 +skip \[1\]\n\n\[1\] skipped: it runs on tpu", printed)
    assert check("dropout", "pallas_tpu")[0] == 1


def crash(_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("op", "stage", "result", "change", "message"),
    [
        ("glu", GluBackward, "dx", lambda dx: dx.at[-1, -1].multiply(1.03), r"dx at \[\d+, \d+\] is"),
        ("glu", GluBackward, "dx", jnp.nan_to_num, "dx at .* expected (nan|-?inf)"),
        ("dropout", Drop, "out", crash, "RuntimeError: no kernel image"),
        ("linear_grad", LinearBackward, "dw", lambda dw: dw * 1.01, "dw is off by 1.0e-02"),
    ],
)
def test_a_wrong_kernel_fails(check, monkeypatch, op, stage, result, change, message):
    spoil(monkeypatch, stage, result, change)
    status, printed = check(op, "ffi")
    assert status == 1
    assert re.search(f"FAIL ffi on {op}, bfloat16, .*{message}", printed)


def test_a_kernel_that_does_not_repeat_fails(check, monkeypatch):
    calls = itertools.count()

    def with_either_zero(out):
        flip = jax.pure_callback(lambda: np.bool_(next(calls) // 2 % 2), jax.ShapeDtypeStruct((), bool))
        return jnp.where(flip & (out == 0), -out, out)

    monkeypatch.setattr(table, "_MOST_THREADS", 1)
    spoil(monkeypatch, Drop, "out", with_either_zero)
    assert "a second run gives other bits" in check("dropout", "ffi")[1]


@pytest.mark.optimised
@pytest.mark.long
def test_every_op_passes():
    result = run_python("-m", "jaxops", "check", "--dtypes", "float16", "--implementations", "ffi")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(re.search(f"^{op} +(pass|skip)", result.stdout, re.MULTILINE) for op in SPECS)
