"""Chooses the kernel for a stage, and says why a better one wasn't used."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

from jaxops import compat
from jaxops.dispatch.site import Site
from jaxops.kernels import xla
from jaxops.kernels.linear_stages import LinearForward
from jaxops.kernels.pallas.interpreter import interpreted
from jaxops.kernels.stage import Avals, Kernel, Stage
from jaxops.settings import Settings

# For each platform, best first: the implementations, and their packages in `jaxops.kernels`. A package is
# imported only when a program is lowered for its platform.
_PACKAGES = {
    "cpu": {"ffi": "ffi"},
    "cuda": {"ffi": "cuda", "pallas_gpu": "pallas_gpu"},
    "tpu": {"pallas_tpu": "pallas_tpu"},
}
_PALLAS = ("pallas_gpu", "pallas_tpu")


@dataclasses.dataclass(frozen=True)
class Choice:
    implementation: str
    kernel: Kernel
    why: str = ""


def plain_kernel(stage: Stage) -> Kernel:
    return xla.KERNELS[type(stage)][0]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jaxops is using slower kernels because {message}", RuntimeWarning, stacklevel=1)


def _why_not_here(implementation: str, operands: Avals, settings: Settings, site: Site) -> str | None:
    if not (settings.interpret and implementation in _PALLAS and settings.implementation):
        if implementation not in _PACKAGES.get(site.platform, ()):
            platforms = " and ".join(name for name, here in _PACKAGES.items() if implementation in here)
            return f"it runs on {platforms}, and this program is for {site.platform}"
        if implementation in _PALLAS and (why := site.why_not_this_device):
            return why
    if implementation == "pallas_gpu" and (why := compat.why_no_mosaic_gpu()):
        return why
    if site.partitioned:
        return "XLA can't partition a kernel on an Auto mesh; use an Explicit mesh or shard_map"
    if not all(isinstance(size, int) for operand in operands.values() for size in operand.shape):
        return "kernels need static shapes"
    return None


def _package(implementation: str, site: Site) -> Any:
    name = implementation if implementation in _PALLAS else _PACKAGES[site.platform][implementation]
    return importlib.import_module(f"jaxops.kernels.{name}")


def _candidates(
    implementation: str, stage: Stage, operands: Avals, settings: Settings, site: Site
) -> Iterator[Kernel | str]:
    """Each kernel that fits, or the reason why it doesn't, best first."""
    if why := _why_not_here(implementation, operands, settings, site):
        yield why
        return
    package, named = _package(implementation, site), bool(settings.implementation)
    if (implementation, site.platform) == ("ffi", "cuda"):
        if not named and not (package.is_built() and type(stage) in package.KERNELS):
            return
        if type(stage) not in package.KERNELS:
            yield "on cuda it has only linear's backward"
            return
    for kernel in package.KERNELS[type(stage)]:
        why = kernel.why_unsupported(stage, operands)
        if not why and implementation not in _PALLAS and (why := package.why_unavailable()) and not named:
            _warn_once(why)
        if why := why or (None if named else kernel.why_slower(stage, operands)):
            yield why
        elif settings.interpret and implementation in _PALLAS:
            yield interpreted(package, kernel)
        else:
            yield kernel


def _why_default_is_xla(site: Site) -> str | None:
    if site.platform not in _PACKAGES:
        return f"there are no kernels for {site.platform}"
    if site.exported:
        return "an exported program must run without jaxops"
    return site.assumption if site.lowering and site.assumption else site.why_not_this_device


def choose(stage: Stage, operands: Avals, settings: Settings, site: Site) -> Choice:
    """Raises if `settings` names an implementation that can't run the stage."""
    plain, named = plain_kernel(stage), settings.implementation
    # The CUDA library has no forward by design: it would call cuBLASLt just as XLA does.
    if (
        named == "xla"
        or stage.xla_only
        or (named, site.platform, type(stage)) == ("ffi", "cuda", LinearForward)
    ):
        return Choice("xla", plain)
    if not named and (why := _why_default_is_xla(site)):
        return Choice("xla", plain, why)

    reasons: dict[str, None] = {}
    for implementation in [named] if named else _PACKAGES[site.platform]:
        for outcome in _candidates(implementation, stage, operands, settings, site):
            if isinstance(outcome, Kernel):
                notes = [*reasons, site.assumption] if site.assumption and not named else reasons
                return Choice(implementation, outcome, "; ".join(notes))
            reasons[outcome] = None
    if named:
        raise ValueError(f"implementation={named!r} can't run {stage.name}: {'; '.join(reasons)}")
    return Choice("xla", plain, "; ".join(reasons))
