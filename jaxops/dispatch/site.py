"""Where a program is going to run, and whether our accelerator kernels were written for that device."""

import dataclasses
import functools
import re

import jax

from jaxops.backends.table import Backend


@dataclasses.dataclass(frozen=True)
class Site:
    platform: str
    shards: int = 1  # How many devices XLA may split the arrays over, as on an Auto mesh.
    exported: bool = False
    lowering: bool = False  # As opposed to `explain`, which may ask about a device that isn't here.

    @functools.cached_property
    def device_kind(self) -> str | None:
        """That of the mesh in use, or else of this process's devices."""
        device = jax.sharding.get_abstract_mesh().abstract_device
        if device is not None and device.device_kind != "cpu":
            return device.device_kind
        try:
            return jax.local_devices(backend=self.platform)[0].device_kind
        except RuntimeError:
            return None

    def why_not_hardware_of(self, backend: Backend) -> str | None:
        hardware = backend.hardware
        if hardware is None or self.device_kind is None or re.search(hardware.pattern, self.device_kind):
            return None
        return f"the kernels are for {hardware.words}, and this is {self.device_kind}"

    def assumption_of(self, backend: Backend) -> str | None:
        """What has to be taken on trust for the back end to run here."""
        if backend.hardware and self.device_kind is None:
            return f"no {self.platform} device is attached, and the kernels are for {backend.hardware.words}"
        return None
