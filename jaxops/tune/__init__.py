"""Checks and times every kernel that this device has, and writes down which should be the default."""

from jaxops.tune.run import tune

__all__ = ["tune"]
