"""What `fuse=True` looks for. Where two patterns want the same step, the earlier one gets it."""

from jaxops.fusion.patterns import cross_entropy, gated, gated_mlp, linear

PATTERNS = [cross_entropy.PATTERN, gated_mlp.PATTERN, gated.PATTERN, linear.PATTERN]
