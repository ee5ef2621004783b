"""Finds regions that no op matches, and that can run a block of rows at a time."""
