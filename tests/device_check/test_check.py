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
from jaxops.device_check import bounds, table
from jaxops.device_check.case import Shapes
from jaxops.ops.dropout.stages import Drop
from jaxops.ops.gated.stages import GluBackward
from jaxops.ops.linear.stages import LinearBackward
from tests.oracles import BF16, F32
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def check(monkeypatch, capsys):
    def run(op, *implementations):
        status = main(["check", "--ops", op, "--dtypes", "bfloat16", "--implementations", *implementations])
        return status, capsys.readouterr().out

    monkeypatch.setattr(table, "LARGE", Shapes((64, 128), (67, 64), (9, 35), 32, 7))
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


EXACT = np.random.default_rng(0).standard_normal((400, 500))
ONES = np.array([256, *[1] * 30, 2], np.float64)


@pytest.mark.parametrize(
    ("bound", "right", "wrong"),
    [
        (bounds.elementwise(EXACT, BF16), EXACT.astype(BF16), (EXACT * (1 + 2**-12)).astype(BF16)),
        (bounds.elementwise(EXACT, BF16), EXACT.astype(BF16), EXACT.astype(F32)),
        (bounds.elementwise(EXACT, F32), (EXACT * (1 + 2e-5)).astype(F32), (EXACT * (1 + 4e-5)).astype(F32)),
        (bounds.summed(ONES, (), BF16), np.array(288, BF16), np.array(286, BF16)),
        (bounds.summed(ONES, (), BF16), np.array(288, BF16), np.array(np.nan, BF16)),
        *(
            (
                bounds.product(EXACT, BF16, BF16),
                EXACT.astype(BF16),
                np.where(EXACT[7, 7] == EXACT, value, EXACT).astype(BF16),
            )
            for value in (EXACT[7, 7] + 0.5, np.nan, np.inf)
        ),
        (
            bounds.product(np.array([1, np.inf]), F32, F32),
            np.array([1, np.nan], F32),
            np.array([1, 3e38], F32),
        ),
    ],
)
@np.errstate(all="ignore")
def test_bounds(bound, right, wrong):
    bound(right)
    with pytest.raises(AssertionError):
        bound(wrong)


@pytest.mark.long
def test_every_op_passes():
    result = run_python("-m", "jaxops", "check", "--dtypes", "float16", "--implementations", "ffi")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(re.search(f"^{op} +(pass|skip)", result.stdout, re.MULTILINE) for op in table.OPS)
