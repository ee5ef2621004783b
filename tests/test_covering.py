"""The choice of cases that `--cover` makes."""

import itertools

import pytest

from tests.covering import covering


def product(*sizes):
    return {str(case): dict(enumerate(case)) for case in itertools.product(*map(range, sizes))}


def combinations(cases, strength):
    return {each for case in cases for each in itertools.combinations(case.items(), strength)}


@pytest.mark.parametrize(("strength", "most"), [(1, 7), (2, 27)])
def test_few_cases_have_every_combination(strength, most):
    cases = product(5, 4, 3, 2)
    chosen = covering(cases, strength)
    assert combinations(map(cases.get, chosen), strength) == combinations(cases.values(), strength)
    assert len(chosen) <= most


def test_a_list_of_cases_stays_whole():
    cases = {
        name: {"fn": object(), "expected": expected} for name, expected in zip("abc", [1, 1, 2], strict=True)
    }
    assert covering(cases, 1) == covering(cases, 2) == set("abc")
    assert len(covering(product(9), 2)) == 9


def test_equal_numbers_of_other_types_are_other_values():
    assert len(covering({repr(value): {"flag": value} for value in (1, 1.0, True)}, 1)) == 3
