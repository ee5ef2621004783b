"""Finds a dense layer whose logits are read only by a loss and its statistics."""
