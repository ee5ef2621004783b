"""Finds the products of a mixture of experts."""
