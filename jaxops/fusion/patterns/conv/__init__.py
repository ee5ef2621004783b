"""Finds convolutions, with their bias and activation."""
