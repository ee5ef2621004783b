"""A product and the cross-entropy of its softmax, without ever holding all the logits."""

from jaxops.ops.cross_entropy.functions import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
