"""Runs every implementation that this device has on every op, and compares it with float64."""

from jaxops.tuning.device_check.table import implementations_here, report

__all__ = ["implementations_here", "report"]
