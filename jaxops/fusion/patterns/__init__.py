"""What `fuse=True` looks for. Where two patterns want the same step, the earlier one gets it."""

from jaxops.fusion.patterns.attention.pattern import PATTERN as ATTENTION
from jaxops.fusion.patterns.conv.pattern import PATTERN as CONVOLUTION
from jaxops.fusion.patterns.conv.pooling import PATTERN as MAX_POOL
from jaxops.fusion.patterns.cross_entropy.pattern import PATTERN as CROSS_ENTROPY
from jaxops.fusion.patterns.gated.mlp import PATTERN as GATED_MLP
from jaxops.fusion.patterns.gated.pattern import PATTERN as GATED
from jaxops.fusion.patterns.linear.pattern import PATTERN as LINEAR
from jaxops.fusion.patterns.norm.pattern import PATTERNS as NORMS
from jaxops.fusion.patterns.ragged.pattern import PATTERN as RAGGED
from jaxops.fusion.patterns.tiling.pattern import TILING as TILING
from jaxops.ir.custom_rules import Unary

PATTERNS = [ATTENTION, CROSS_ENTROPY, *NORMS, GATED_MLP, GATED, LINEAR, RAGGED, CONVOLUTION, MAX_POOL]


def looked_into() -> list[Unary]:
    return list(dict.fromkeys(function for pattern in PATTERNS for function in pattern.looks_into))
