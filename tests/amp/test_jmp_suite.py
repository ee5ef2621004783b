"""Runs the tests that jmp ships with, on jaxops. docs/from-jmp.md explains each one that fails."""

import importlib.util
import re
import sys
import unittest
from unittest import mock

import pytest

import jaxops

DIFFERENCES = {
    "loss_scale": [
        "test_dynamic_loss_scale_raises_type_error_on_int_loss_scale",
        "test_dynamic_loss_scale_raises_type_error_on_int_min_loss_scale",
        "test_dynamic_loss_scale_tree",
        "test_select_tree_rejects_non_scalar",
        "test_static_empty_trees_StaticLossScale",
    ],
    "policy": ["test_get_policy_almost_dtype", *(f"test_str{case}" for case in range(5))],
}


def cases(name):
    spec = importlib.util.find_spec(f"jmp._src.{name}_test")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys.modules["jmp._src"], name, jaxops):
        spec.loader.exec_module(module)
    return unittest.defaultTestLoader.loadTestsFromModule(module)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", DIFFERENCES)
def test_only_the_documented_differences_fail(name):
    result = cases(name).run(unittest.TestResult())
    failed = [re.search(r"\.(test_\w+)", case.id())[1] for case, _ in result.failures + result.errors]
    assert sorted(failed) == DIFFERENCES[name] and result.testsRun >= 25
