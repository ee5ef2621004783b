"""Follows a layer's logits to the few numbers for each token that a cross-entropy makes of them."""
