"""The back ends other than XLA: where each runs, and how it finds a stage's kernels."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops.backends.native import cpu, cuda
from jaxops.backends.pallas.device import Device
from jaxops.backends.pallas.interpreter import interpreted
from jaxops.backends.stage import Kernel, Stage
from jaxops.base import compat


@dataclasses.dataclass(frozen=True)
class Hardware:
    oldest: int  # A GPU's major compute capability, or a TPU's version.
    description: str


@functools.cache
def _table(family: str | None, file: str) -> Mapping[type[Stage], Sequence[Any]]:
    """A file is imported only when a program is lowered for its platform."""
    if family is None or importlib.util.find_spec(f"{family}.{file}") is None:
        return {}
    return importlib.import_module(f"{family}.{file}").KERNELS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    implementation: str
    platform: str
    file: str  # In an op family's folder. Its KERNELS maps stage types to kernels, best first.
    hardware: Hardware | None = None
    has_interpreter: bool = False
    # Whether built-in rules know where its kernels win. If not, they run by name or by a tuning file.
    is_proven: bool = False
    # Whether they are JAX's own, for one op. Then it is no news that another op has none.
    is_borrowed: bool = False

    def listed(self, stage: Stage) -> Sequence[Any]:
        return _table(stage.family, self.file).get(type(stage), ())

    def kernels(self, stage: Stage, interpret: bool) -> Sequence[Kernel]:
        return self.listed(stage)

    def concerns(self, stage: Stage) -> bool:
        return not self.is_borrowed or bool(self.listed(stage))

    def is_opted_in(self) -> bool:
        """Otherwise the default passes over it without a word."""
        return True

    def why_not_this_jax(self) -> str | None:
        return None

    def why_not_installed(self) -> str | None:
        """The default warns of this, since users can fix it."""
        return None


class _Cpu(Backend):
    def why_not_installed(self) -> str | None:
        return cpu.why_unavailable()


class _Cuda(Backend):
    def is_opted_in(self) -> bool:
        return cuda.is_built()

    def why_not_installed(self) -> str | None:
        return cuda.why_unavailable()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pallas(Backend):
    file: str = "pallas"
    has_interpreter: bool = True

    @property
    def device(self) -> Device:
        return importlib.import_module(f"jaxops.backends.{self.implementation}").DEVICE

    def kernels(self, stage: Stage, interpret: bool) -> Sequence[Kernel]:
        kernels = [each if self.is_borrowed else each.on(self.device) for each in self.listed(stage)]
        return [interpreted(self, *entry) for entry in enumerate(kernels)] if interpret else kernels


class _MosaicGpu(_Pallas):
    def why_not_this_jax(self) -> str | None:
        return compat.why_no_mosaic_gpu()


_AMPERE = Hardware(8, "compute capability 8.0 or more")  # The first that multiplies bfloat16.
_HOPPER = Hardware(9, "compute capability 9.0 or more (Hopper or Blackwell)")  # The first with TMA.
_TPU_V5 = Hardware(5, "a TPU v5 or newer")

# On each platform, best first.
BACKENDS = (
    _Cpu(name="cpu", implementation="ffi", platform="cpu", file="cpu", is_proven=True),
    _Cuda(name="cuda", implementation="ffi", platform="cuda", file="cuda", hardware=_AMPERE),
    _MosaicGpu(name="pallas_gpu", implementation="pallas_gpu", platform="cuda", hardware=_HOPPER),
    Backend(
        name="cudnn", implementation="cudnn", platform="cuda", file="cudnn", is_proven=True, is_borrowed=True
    ),
    _Pallas(name="pallas_tpu", implementation="pallas_tpu", platform="tpu", hardware=_TPU_V5),
    _Pallas(
        name="splash",
        implementation="pallas_tpu",
        platform="tpu",
        file="splash",
        hardware=_TPU_V5,
        is_proven=True,
        is_borrowed=True,
    ),
)
EVERY_BACKEND = tuple(backend.name for backend in BACKENDS)
