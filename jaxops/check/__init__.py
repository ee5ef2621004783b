"""Runs every implementation that this device has on every op, and compares it with float64."""

from jaxops.check.case import DTYPES
from jaxops.check.table import OPS, report

__all__ = ["DTYPES", "OPS", "report"]
