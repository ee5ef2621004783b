"""What `fuse=True` looks for. Where two patterns want the same step, the earlier one gets it."""

from jaxops.fusion.patterns import attention, cross_entropy, gated, gated_mlp, linear, norm

PATTERNS = [
    attention.PATTERN,
    cross_entropy.PATTERN,
    *norm.PATTERNS,
    gated_mlp.PATTERN,
    gated.PATTERN,
    linear.PATTERN,
]
