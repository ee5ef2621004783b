"""The package as a whole: its version, its API page, old pickles and the direction of its imports."""

import ast
import importlib.metadata
import re

import pytest

import jaxops
from tests.support import ROOT, run_python
from tools import api_page


def test_the_version_is_the_installed_one():
    assert jaxops.__version__ == importlib.metadata.version("jaxops")


def test_the_api_page_is_current_and_whole():
    page = api_page.PAGE.read_text(encoding="utf-8")
    assert page == api_page.page(), "run `make api`"
    assert all(re.search(f"^###? jaxops.{name}$", page, re.MULTILINE) for name in jaxops.__all__)


def test_the_code_that_the_contributors_page_quotes_is_current():
    page = (ROOT / "docs/adding-an-op.md").read_text(encoding="utf-8")
    quotes = re.findall(r"From `(\S+)`:\n\n```python\n(.*?)```", page, re.DOTALL)
    assert len(quotes) == page.count("```python")
    assert [path for path, code in quotes if code not in (ROOT / path).read_text(encoding="utf-8")] == []


OPEN_PICKLES = """
import pickle
stored = pickle.loads(open("tests/data/pickles_1.pkl", "rb").read())
import jaxops
assert all(function is getattr(jaxops, name) for name, function in stored["functions"].items())
assert type(stored["sums"]) is jaxops.LinearGrads and stored["sums"].w.tolist() == [1, 1]
assert stored["policy"] == jaxops.get_policy("p=f32,c=bf16,o=f16")
assert [float(scale.loss_scale) for scale in stored["scales"]] == [1, 8, 1024]
assert stored["scales"][2].period == 7
assert stored["state"].master["w"].tolist() == [1, 2]
report = stored["report"]
assert report.fused[0].activation == "relu" and report.near_misses == () and "linear_forward" in str(report)
"""


def test_pickles_of_the_first_release_open_before_jaxops_is_imported():
    result = run_python("-c", OPEN_PICKLES)
    assert result.returncode == 0, result.stderr


# Each may import only those after it.
LAYERS = ["nnx", "eqx", "diagnose", "amp", "fusion", "ops", "dispatch", "backends"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def sources(part):
    return [*ROOT.glob(f"jaxops/{part}.py"), *ROOT.glob(f"jaxops/{part}/**/*.py")]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    above = tuple(f"jaxops.{name}." for name in LAYERS[: LAYERS.index(layer)])
    assert sources(layer)
    assert not [(path, name) for path in sources(layer) for name in imports(path) if name.startswith(above)]


def test_only_patterns_know_an_op_in_autocast_and_fusion():
    paths = [path for path in (*sources("amp"), *sources("fusion")) if path.parent.name != "patterns"]
    assert not [(path, name) for path in paths for name in imports(path) if name.startswith("jaxops.ops.")]
