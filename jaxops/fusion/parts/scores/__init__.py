"""Reads the steps from attention's scores to its output."""
