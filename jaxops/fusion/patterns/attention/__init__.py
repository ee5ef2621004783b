"""Finds attention: two matmuls with a softmax between them."""
