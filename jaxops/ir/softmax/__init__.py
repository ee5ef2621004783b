"""Finds each softmax and logsumexp, and reads the steps around it. Attention and the loss build on this."""
