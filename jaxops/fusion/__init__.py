"""Finds dense layers, gated activations and gated MLPs in a jaxpr, and runs them as our ops."""
