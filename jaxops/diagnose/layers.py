"""The places where a program rounds to 16 bits, and the ops that they belong to."""

import dataclasses

import numpy as np

from jaxops.diagnose.sites import CallContext, SourceSite
from jaxops.diagnose.steps import Atom


@dataclasses.dataclass(eq=False)
class ModelOp:
    """One op of the model, forward and backward."""

    site: SourceSite
    context: CallContext
    name: str
    parameter: int | None = None  # The input that it multiplies by.
    is_fused: bool = False


@dataclasses.dataclass(eq=False)
class Rounding:
    layer: ModelOp
    dtype: np.dtype
    source: Atom
    result: int
    loops: tuple[tuple[int, bool], ...]
    is_spare: bool  # A cast of autocast's that no product has read yet.
    is_operand: bool = False

    @property
    def site(self) -> SourceSite:
        return self.layer.site
