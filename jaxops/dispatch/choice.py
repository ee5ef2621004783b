"""Chooses the kernel for a stage, and says why a better one wasn't used."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Iterator

from jaxops.kernels import xla
from jaxops.kernels.stage import Avals, Kernel, Stage

# Each is imported only when a program is lowered for its platform.
_NATIVE = {"cpu": "ffi"}
_PLATFORMS = {"ffi": "cpu", "pallas_gpu": "cuda", "pallas_tpu": "tpu"}


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a program is going to run."""

    platform: str
    partitioned: bool = False  # XLA will split the arrays over devices, as on an Auto mesh.
    exported: bool = False


@dataclasses.dataclass(frozen=True)
class Choice:
    implementation: str
    kernel: Kernel
    why: str = ""


def plain_kernel(stage: Stage) -> Kernel:
    return xla.KERNELS[type(stage)][0]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jaxops is using XLA, which is slower, because {message}", RuntimeWarning, stacklevel=1)


def _why_not_here(implementation: str, operands: Avals, site: Site) -> str | None:
    if _PLATFORMS[implementation] != site.platform:
        return f"it runs on {_PLATFORMS[implementation]}, and this program is for {site.platform}"
    if implementation not in _NATIVE.values():
        return "this release has no such kernels"
    if site.partitioned:
        return "XLA can't partition a kernel on an Auto mesh; use an Explicit mesh or shard_map"
    if not all(isinstance(size, int) for operand in operands.values() for size in operand.shape):
        return "kernels need static shapes"
    return None


def _candidates(
    implementation: str, stage: Stage, operands: Avals, site: Site, named: bool
) -> Iterator[Kernel | str]:
    """Each kernel that fits, or the reason why it doesn't, best first."""
    if why := _why_not_here(implementation, operands, site):
        yield why
        return
    package = importlib.import_module(f"jaxops.kernels.{implementation}")
    for kernel in package.KERNELS[type(stage)]:
        why = kernel.why_unsupported(stage, operands)
        if not why and (why := package.why_unavailable()) and not named:
            _warn_once(why)
        yield why or (not named and kernel.why_slower(stage, operands)) or kernel


def choose(stage: Stage, operands: Avals, implementation: str | None, site: Site) -> Choice:
    """Raises if `implementation` is named and can't run the stage."""
    plain = plain_kernel(stage)
    if implementation == "xla" or stage.xla_only:
        return Choice("xla", plain)
    candidate = implementation or _NATIVE.get(site.platform)
    if candidate is None:
        return Choice("xla", plain, f"there are no kernels for {site.platform}")
    if site.exported and not implementation:
        return Choice("xla", plain, "an exported program must run without jaxops")

    reasons: dict[str, None] = {}
    for outcome in _candidates(candidate, stage, operands, site, named=bool(implementation)):
        if isinstance(outcome, Kernel):
            return Choice(candidate, outcome, "; ".join(reasons))
        reasons[outcome] = None
    if implementation:
        raise ValueError(f"implementation={implementation!r} can't run {stage.name}: {'; '.join(reasons)}")
    return Choice("xla", plain, "; ".join(reasons))
