"""Where a program is going to run, and whether our accelerator kernels were written for that device."""

import dataclasses
import functools
import re

import jax

# For each platform: the devices by their kind, in words.
_DEVICES = {
    "cuda": (r"\bG?H\d+\b", "a Hopper GPU, such as an H100"),
    "tpu": (r"TPU ?v?[5-9]", "a TPU v5 or newer"),
}


@dataclasses.dataclass(frozen=True)
class Site:
    platform: str
    partitioned: bool = False  # XLA will split the arrays over devices, as on an Auto mesh.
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

    @property
    def why_not_this_device(self) -> str | None:
        if self.platform not in _DEVICES or (kind := self.device_kind) is None:
            return None
        pattern, wanted = _DEVICES[self.platform]
        return None if re.search(pattern, kind) else f"the kernels are for {wanted}, and this is {kind}"

    @property
    def assumption(self) -> str | None:
        """What has to be taken on trust for kernels to run here."""
        if self.platform in _DEVICES and self.device_kind is None:
            return (
                f"no {self.platform} device is attached, and the kernels are for {_DEVICES[self.platform][1]}"
            )
        return None
