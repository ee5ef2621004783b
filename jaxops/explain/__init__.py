"""Reports what a function computes in which dtype, what was fused, and which kernels run."""

from jaxops.explain.function import explain
from jaxops.explain.report import Coverage, Report, Row
from jaxops.fusion.scopes import Fusion, NearMiss, TiledFusion

__all__ = ["Coverage", "Fusion", "NearMiss", "Report", "Row", "TiledFusion", "explain"]

# In `jaxops`, the function takes this package's name, so `jaxops.explain.Report` looks here.
vars(explain).update(
    Coverage=Coverage, Fusion=Fusion, NearMiss=NearMiss, Report=Report, Row=Row, TiledFusion=TiledFusion
)
