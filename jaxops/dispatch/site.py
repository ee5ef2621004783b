"""Where a program is going to run, and whether a back end's kernels can run there."""

import dataclasses

import jax
from jax.extend.backend import get_backend

from jaxops.backends import devices
from jaxops.backends.stage import Avals, Stage
from jaxops.backends.table import Backend


@dataclasses.dataclass(frozen=True)
class Site:
    platform: str
    shards: int = 1  # How many devices XLA may split the arrays over, as on an Auto mesh.
    is_in_shard_map: bool = False
    exported: bool = False
    lowering: bool = False  # As opposed to `explain`, which may ask about a device that isn't here.

    def why_not_hardware_of(self, backend: Backend) -> str | None:
        hardware = backend.hardware
        if hardware is None or (kind := devices.kind(self.platform)) is None:
            return None
        if (devices.generation(self.platform) or 0) >= hardware.oldest:
            return None
        return f"the kernels are for {hardware.description}, and this is {kind}"

    def why_not_partitioned(self, stage: Stage, operands: Avals) -> str | None:
        """Why the stage can't be given its shards of an Auto mesh."""
        shapes = {name: operand.shape for name, operand in operands.items()}
        if self.exported:
            return "an exported program can't have a kernel partitioned"
        if self.is_in_shard_map:
            return "XLA can't partition a kernel where only some of a mesh's axes are Auto"
        if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined, unused-ignore]
            return "kernels on an Auto mesh need jax_use_shardy_partitioner"
        if get_backend().runtime_type.startswith("proxy"):  # As with Pathways.
            return "the compiler runs in another process, where it can't ask for a kernel's shard"
        if any(0 in shape for shape in shapes.values()):
            return "there is nothing to partition in an empty array"
        return "it has no axis labels, which an Auto mesh needs" if stage.labels(shapes) is None else None

    def why_not_program(self, backend: Backend, stage: Stage, operands: Avals) -> str | None:
        if why := backend.why_not_this_jax():
            return why
        if not all(isinstance(size, int) for operand in operands.values() for size in operand.shape):
            return "kernels need static shapes"
        return self.why_not_partitioned(stage, operands) if self.shards > 1 else None

    def assumption_of(self, backend: Backend) -> str | None:
        """What has to be taken on trust for the back end to run here."""
        if backend.hardware and devices.kind(self.platform) is None:
            needed = backend.hardware.description
            return f"no {self.platform} device is attached, and the kernels are for {needed}"
        return None
