"""The package as a whole: its version, stored policies, its layout and its names."""

import ast
import collections
import importlib.metadata
import pickle

import pytest

import jaxops
from tests.support import ROOT

PACKAGE = ROOT / "jaxops"
# Each may import only those after it.
PARTS = """
    __main__ __init__ nnx eqx checkpoint_policies tuning diagnose explain optim amp fusion ops
    testing weights policy recipe dispatch backends ir base
""".split()  # noqa: SIM905


def test_the_version_is_the_installed_one():
    assert jaxops.__version__ == importlib.metadata.version("jaxops")


def test_a_policy_and_loss_scales_pickled_by_the_first_release_open():
    stored = pickle.loads((ROOT / "tests/data/policy_and_scales_1.pkl").read_bytes())
    assert stored["policy"] == jaxops.get_policy("p=f32,c=bf16,o=f16")
    assert [float(scale.loss_scale) for scale in stored["scales"]] == [1, 8, 1024]
    assert stored["scales"][2].period == 7


def sources(part):
    return [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]


def syntax(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imports(path):
    for node in ast.walk(syntax(path)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_every_part_has_a_place_in_the_order():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(
        PARTS
    )


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_one_way(part):
    allowed = [["jaxops", name] for name in PARTS[PARTS.index(part) :]]
    ours = [
        (path, name.split("."))
        for path in sources(part)
        for name in imports(path)
        if name.startswith("jaxops")
    ]
    assert [(path, name) for path, name in ours if name[:2] not in allowed] == []


def test_only_patterns_know_an_op_in_autocast_and_fusion():
    paths = [path for path in (*sources("amp"), *sources("fusion")) if "patterns" not in path.parts]
    assert not [(path, name) for path in paths for name in imports(path) if name.startswith("jaxops.ops.")]


@pytest.mark.parametrize(
    ("name", "home"), [("jax._src", "base/compat.py"), ("jax.extend.core.jaxprs_in_params", "ir/calls.py")]
)
def test_one_module_alone_imports(name, home):
    users = [path for path in PACKAGE.rglob("*.py") if any(each.startswith(name) for each in imports(path))]
    assert users == [PACKAGE / home]


def type_names(path):
    for node in syntax(path).body:
        if isinstance(node, ast.ClassDef):
            yield node.name.lstrip("_")
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp):
            yield from (
                name for each in node.targets if not (name := ast.unparse(each).lstrip("_")).isupper()
            )


def test_no_two_types_share_a_name():
    """The frameworks' layers keep their hosts' names, and the two public reports keep theirs."""
    paths = [path for part in PARTS if part not in ("nnx", "eqx") for path in sources(part)]
    counts = collections.Counter(name for path in paths for name in type_names(path))
    assert [name for name, count in counts.items() if count > 1] == ["Report"]
