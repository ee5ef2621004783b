"""Finds dense layers and their activations. The gated MLP and the loss build on these."""
