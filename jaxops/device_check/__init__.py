"""Runs every implementation that this device has on every op, and compares it with float64."""

from jaxops.device_check.case import DTYPES
from jaxops.device_check.table import OPS, implementations_here, report

__all__ = ["DTYPES", "OPS", "implementations_here", "report"]
