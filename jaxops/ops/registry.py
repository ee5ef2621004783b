"""Every op's spec."""

from jaxops.ops.arithmetic import spec as arithmetic
from jaxops.ops.attention import spec as attention
from jaxops.ops.conv import spec as conv
from jaxops.ops.cross_entropy import spec as cross_entropy
from jaxops.ops.dropout import spec as dropout
from jaxops.ops.gated import spec as gated
from jaxops.ops.group_norm import spec as group_norm
from jaxops.ops.linear import spec as linear
from jaxops.ops.norm import spec as norm
from jaxops.ops.ragged import spec as ragged

_FAMILIES = linear, ragged, conv, cross_entropy, attention, gated, norm, group_norm, arithmetic, dropout
SPECS = {spec.name: spec for family in _FAMILIES for spec in family.SPECS}
