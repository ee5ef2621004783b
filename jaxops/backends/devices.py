"""What kind of device a program is being built for."""

import contextlib
import platform as host
import re
from collections.abc import Iterable
from typing import Any

import jax

from jaxops.backends.native import cpu

# A mesh can describe a card that isn't attached, and then gives only its name.
_CAPABILITIES_BY_NAME = {
    r"RTX (50[5-9]0\b|PRO)": (12, 0),
    r"\bGB10\b": (12, 1),
    r"\bG?B300\b": (10, 3),
    r"\bG?B[12]00\b": (10, 0),
    r"\bG?H\d+\b": (9, 0),
    r"\bL\d+S?\b|RTX 40[5-9]0\b|\bAda\b": (8, 9),
    r"\bOrin\b": (8, 7),
    r"\bA(100|800|30)\b": (8, 0),
    r"\bA\d+G?\b|RTX 30[5-9]0\b": (8, 6),
}


def default_platform() -> str:
    """By the name that lowering gives it."""
    return jax.default_backend().replace("gpu", "cuda")


def _attached(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def on_mesh_of(avals: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Puts the arrays' mesh in use, if none is."""
    in_use = jax.sharding.get_abstract_mesh()
    mesh = next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), None)
    if mesh is None or not in_use.empty or in_use.abstract_device:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def kind(platform: str) -> str | None:
    """That of the mesh in use, or else of this process's devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None and device.device_kind != "cpu":
        return device.device_kind
    return next((device.device_kind for device in _attached(platform)), None)


def compute_capability() -> tuple[int, ...] | None:
    """Of the NVIDIA GPU that `kind` names, if it is known."""
    name = kind("cuda") or ""
    for card in _attached("cuda"):
        if card.device_kind == name:
            return tuple(map(int, card.compute_capability.split(".")))
    return next((each for pattern, each in _CAPABILITIES_BY_NAME.items() if re.search(pattern, name)), None)


def generation(platform: str) -> int | None:
    """A GPU's major compute capability, or a TPU's version."""
    if platform == "cuda":
        capability = compute_capability()
        return capability[0] if capability else None
    version = re.search(r"TPU ?v?(\d+)", kind(platform) or "")
    return int(version[1]) if version else None


def intended_platform() -> str:
    """While tracing: that of the devices which the mesh in use describes, or else the default."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        return default_platform()
    if device.device_kind == "cpu" or device.device_kind.startswith("TPU"):
        return device.device_kind[:3].lower()
    return "cuda"


def lacks_unit_for(eight_bits: str) -> bool:
    """Whether "int8" or "fp8" matmuls are known to be no faster than 16-bit ones."""
    platform, is_int8 = intended_platform(), eight_bits == "int8"
    if platform == "cpu":
        return not is_int8 or not (cpu.why_unavailable() or cpu.multiplies_int8_faster())
    if platform == "tpu":
        return (generation(platform) or 7) < (5 if is_int8 else 7)
    return (compute_capability() or (9, 0)) < ((7, 5) if is_int8 else (8, 9))


def description(platform: str) -> str:
    """Devices with the same one can share a tuning file."""
    if platform != "cpu":
        return kind(platform) or f"an unknown {platform} device"
    if cpu.why_unavailable():
        return f"{host.machine()} cpu, without the native library"
    units = ", bfloat16 matrix units" * cpu.xla_multiplies_bfloat16_faster()
    return f"{host.machine()} cpu, {cpu.instruction_set()}{units}"
