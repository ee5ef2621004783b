"""Finds RMS norms and layer norms."""
