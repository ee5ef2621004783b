"""The report as text, JSON and a plot."""

import dataclasses
import gc
import json
import pickle
import re
import runpy
import sys
from xml.etree import ElementTree

import jax
import matplotlib
import numpy as np
import pytest

import jaxops
from jaxops.diagnose import Parameter
from tests.diagnose.support import W, X, inputs, relative_error, two_layers
from tests.support import ROOT


@pytest.fixture(scope="module")
def report():
    return jaxops.diagnose(two_layers, "c=f16")(*inputs(gain=1e5))


def test_the_text_has_the_verdict_the_line_and_a_call_that_works(report):
    text = str(report)
    assert text.startswith("In float16 the") and 'z = (x * gain) @ params["w"]' in text
    pasted = {"jaxops": jaxops, "two_layers": two_layers}
    exec(report.call, pasted)
    assert all(line in text for line in report.call.splitlines())
    scale, arguments = pasted["loss_scale"], inputs(gain=1e5)
    gradients = scale.unscale(jax.grad(lambda *args: scale.scale(pasted["mixed"](*args)))(*arguments))
    exact = jax.grad(two_layers)(*arguments)
    errors = {name: relative_error(gradients[name], exact[name]) for name in exact}
    assert {each.name: each.error_after for each in report.parameters} == pytest.approx(errors, rel=0.02)
    assert max(errors.values()) < 1e-3


def test_the_text_fits_on_a_screen_and_the_table_is_whole(report):
    parameters = [Parameter(f"{'long/' * 40}\n{i}", (128, 4096, 4096), i / 100, 0.001) for i in range(500)]
    finding = dataclasses.replace(report.findings[0], scope="deep/" * 50, parameter="long/" * 50)
    large = dataclasses.replace(report, findings=[finding] * 9, parameters=parameters)
    lines = str(large).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert "499%" in str(large) and len(large.table().splitlines()) == 501


def test_the_dict_is_strict_json(report):
    plain = report.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert (plain["error"], plain["findings"][0]["kind"]) == (None, "overflow")
    assert (plain["loss_scale"], plain["full_scopes"]) == (report.loss_scale, report.full_scopes)


def test_no_tensor_outlives_the_call():
    def live():
        return sum(each.size for each in jax.live_arrays())

    arguments = inputs(gain=1e5)
    jaxops.diagnose(two_layers, "c=f16")(*arguments)
    gc.collect()
    before = live()
    kept = jaxops.diagnose(two_layers, "c=f16")(*arguments)
    assert live() <= before
    assert pickle.loads(pickle.dumps(kept)).to_dict() == kept.to_dict()


def test_the_ranges_are_those_of_float32(report):
    operand, weight = (np.abs(np.float64(each)) for each in (X * 1e5, W))
    first, second = report.ranges
    largest = max(operand.max(), np.abs(np.float64(X) * 1e5 @ np.float64(W)).max())
    assert first.values == pytest.approx((weight.mean(), largest), rel=1e-5)
    assert (first.blamed, second.blamed) == (("forward",), ())


def test_the_plot_shows_names_as_they_are(report, tmp_path):
    name = r"cost $\frac$ <b> & _x"
    ranges = [dataclasses.replace(report.ranges[0], name=name), *report.ranges[1:] * 60]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        dataclasses.replace(report, ranges=ranges).plot(tmp_path / "ranges.svg")
    texts = set(ElementTree.parse(tmp_path / "ranges.svg").getroot().itertext())
    assert {name, "zero or inf in float16", "a finding"} <= texts


@pytest.mark.parametrize("changes", [{"dtype": "bfloat16"}, {"ranges": []}], ids=str)
def test_a_path_with_no_suffix_gets_a_png(report, tmp_path, changes):
    dataclasses.replace(report, **changes).plot(str(tmp_path / "ranges"))
    assert (tmp_path / "ranges").read_bytes().startswith(b"\x89PNG")


def test_the_plot_says_what_it_lacks(report, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="got 3"):
        report.plot(3)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"jaxops\[plot\]"):
        report.plot(tmp_path / "ranges.png")


@pytest.mark.long
def test_the_docs_show_the_real_report(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/diagnose.md").read_text(encoding="utf-8")
    script, shown = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "text"))
    (tmp_path / "model.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(tmp_path / "model.py"))

    def steady(text):
        """The errors' digits, and so the table's order, depend on the order of XLA's sums."""
        return re.sub(r"[\d.]+%", "%", text.partition("\nparameter ")[0]).split()

    assert steady(capsys.readouterr().out) == steady(shown)
    assert (tmp_path / "diagnose.png").stat().st_size
