"""Where a program is going to run, and whether a back end's kernels can run there."""

import dataclasses

from jaxops.backends import devices
from jaxops.backends.stage import Avals
from jaxops.backends.table import Backend


@dataclasses.dataclass(frozen=True)
class Site:
    platform: str
    shards: int = 1  # How many devices XLA may split the arrays over, as on an Auto mesh.
    exported: bool = False
    lowering: bool = False  # As opposed to `explain`, which may ask about a device that isn't here.

    def why_not_hardware_of(self, backend: Backend) -> str | None:
        hardware = backend.hardware
        if hardware is None or (kind := devices.kind(self.platform)) is None:
            return None
        if (devices.generation(self.platform) or 0) >= hardware.oldest:
            return None
        return f"the kernels are for {hardware.description}, and this is {kind}"

    def why_not_program(self, backend: Backend, operands: Avals) -> str | None:
        if why := backend.why_not_this_jax():
            return why
        if self.shards > 1:
            return "XLA can't partition a kernel on an Auto mesh; use an Explicit mesh or shard_map"
        if not all(isinstance(size, int) for operand in operands.values() for size in operand.shape):
            return "kernels need static shapes"
        return None

    def assumption_of(self, backend: Backend) -> str | None:
        """What has to be taken on trust for the back end to run here."""
        if backend.hardware and devices.kind(self.platform) is None:
            needed = backend.hardware.description
            return f"no {self.platform} device is attached, and the kernels are for {needed}"
        return None
