"""The specs agree with themselves, and their oracles stand apart from the code that they judge."""

import ast
import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit, ndtr

from jaxops.ops.activations.oracle import activate
from jaxops.ops.specs.float64 import f64, sum_to
from tests.backends.pallas import targets
from tests.ops.subjects import cotangent_like, differentiated, in_float64
from tests.support import ROOT


def test_the_plain_twin_is_the_oracle(subject):
    inputs = subject.inputs()
    out, *gradients = in_float64(differentiated(subject.plain), inputs)
    results = jax.tree.leaves(out)
    if not subject.spec.is_gradient:
        inputs += [cotangent_like(result.astype("f4")) for result in results]
        results += gradients
    operands = tuple(dataclasses.replace(each, dtype=np.dtype("f8")) for each in subject.sample.operands)
    exact = subject.spec.oracle(dataclasses.replace(subject.sample, operands=operands), *map(f64, inputs))
    for got, terms in zip(results, exact.values(), strict=True):
        np.testing.assert_allclose(got, sum_to(terms, got.shape), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("target", [targets.H100, targets.V5E], ids=["h100", "v5e"])
def test_the_default_lowers_for_accelerators(subject, target):
    text = targets.lowered(target, differentiated(subject.ours), subject.sample.types).as_text()
    assert "stablehlo" in text and "custom_call" not in text  # Subjects are too small for a kernel there.


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("jaxops/ops/*/oracle.py"), ROOT / "jaxops/ops/specs/float64.py"],
    ids=lambda path: path.parent.name,
)
def test_oracles_import_only_numpy_and_each_other(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    others = {name for name in modules if not name.endswith((".oracle", ".float64"))}
    assert others <= {"collections.abc", "math", "ml_dtypes", "numpy", "typing"}


def test_the_activations_oracle_is_scipys_far_into_the_tails():
    z = np.linspace(-30, 30, 1201)
    cubic = np.sqrt(8 / np.pi) * (z + 0.044715 * z**3)
    for name, wanted in {
        "sigmoid": expit(z),
        "silu": z * expit(z),
        "gelu": z * ndtr(z),
        "gelu_tanh": z * expit(cubic),
    }.items():
        value, slope = activate(name, z)
        np.testing.assert_allclose(value, wanted, rtol=1e-11, atol=1e-300)
        np.testing.assert_allclose(
            slope, (activate(name, z + 1e-6)[0] - activate(name, z - 1e-6)[0]) / 2e-6, atol=1e-8
        )
