"""Whole steps on one H100 or eight: estimated from a compile with no card, or timed on one."""
