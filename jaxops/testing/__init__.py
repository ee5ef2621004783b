"""Assertions for your own tests, in units in the last place (ulps)."""

from jaxops.testing.compare import WorstElement, assert_within_ulps
from jaxops.testing.float64 import check_against_float64
from jaxops.testing.ulps import ulp_distance

__all__ = ["WorstElement", "assert_within_ulps", "check_against_float64", "ulp_distance"]
