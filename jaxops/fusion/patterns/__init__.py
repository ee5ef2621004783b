"""What `fuse=True` looks for. Where two patterns want the same step, the earlier one gets it."""

from jaxops.fusion.patterns import gated, gated_mlp, linear

PATTERNS = [gated_mlp.PATTERN, gated.PATTERN, linear.PATTERN]
