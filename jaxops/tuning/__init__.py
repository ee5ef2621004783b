"""Checks and times every kernel that this device has, and writes down which should be the default."""

from jaxops.tuning.run import tune

__all__ = ["tune"]
