"""Every op's spec."""

from jaxops.ops.arithmetic import spec as arithmetic
from jaxops.ops.cross_entropy import spec as cross_entropy
from jaxops.ops.dropout import spec as dropout
from jaxops.ops.gated import spec as gated
from jaxops.ops.linear import spec as linear

SPECS = {
    spec.name: spec for family in (linear, cross_entropy, gated, arithmetic, dropout) for spec in family.SPECS
}
