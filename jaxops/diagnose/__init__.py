"""Finds where half precision breaks a model, and what fixes it."""

from jaxops.diagnose.function import diagnose
from jaxops.diagnose.report import Finding, OwnFault, Parameter, Range, Report

__all__ = ["Finding", "OwnFault", "Parameter", "Range", "Report", "diagnose"]

# In `jaxops`, the function takes this package's name, so `jaxops.diagnose.Report` looks here.
vars(diagnose).update(Finding=Finding, OwnFault=OwnFault, Parameter=Parameter, Range=Range, Report=Report)
