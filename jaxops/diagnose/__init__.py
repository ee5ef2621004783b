"""Finds where half precision breaks a model, and what mends it."""

from jaxops.diagnose.function import diagnose
from jaxops.diagnose.report import Finding, OwnFault, Parameter, Range, Report

__all__ = ["Finding", "OwnFault", "Parameter", "Range", "Report", "diagnose"]
