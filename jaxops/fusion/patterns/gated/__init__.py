"""Finds gated activations, and the MLPs around them."""
