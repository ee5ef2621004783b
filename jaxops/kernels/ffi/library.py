"""Finds and loads the native library, on first use."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import jax
import jaxlib.version

from jaxops import checks

_FILE = "libjaxops_cpu.so"
_INTERFACE_VERSION = 1  # The twin of jaxops_interface_version() in ffi/cpu/handlers/library.cc.
_REMEDY = (
    "Install a C++17 compiler (g++ or clang++), then install jaxops again with "
    "`pip install --force-reinstall --no-deps --no-cache-dir` and the path or URL that you used."
)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _locate() -> Path:
    if override := os.environ.get("JAXOPS_LIBRARY", "").strip():
        return Path(override)
    # Python started in a checkout imports the sources there, while the library is in site-packages.
    folders = [Path(__file__).parents[2], *(Path(entry, "jaxops") for entry in sys.path)]
    for folder in folders:
        if (folder / _FILE).is_file():
            return folder / _FILE
    raise OSError("it was not built when jaxops was installed")


def _open() -> ctypes.CDLL:
    path = _locate()
    library = ctypes.CDLL(str(path))
    if library.jaxops_interface_version() != _INTERFACE_VERSION:
        raise OSError(f"{path} was built from another version of jaxops")
    for text in (library.jaxops_jaxlib_version, library.jaxops_available_isa, library.jaxops_active_isa):
        text.restype = ctypes.c_char_p
    # Registering a handler from newer headers would take JAX's whole CPU back end down.
    built_with, running = library.jaxops_jaxlib_version().decode(), jaxlib.version.__version__
    if _release(built_with) > _release(running):
        raise OSError(f"{path} was built for jaxlib {built_with} or newer, and this is {running}")
    return library


def _instruction_sets(library: ctypes.CDLL) -> list[str]:
    names: list[str] = []
    while name := library.jaxops_available_isa(len(names)):
        names.append(name.decode())
    return names


def _select(library: ctypes.CDLL, argument: str, name: str) -> None:
    name = checks.one_of(f"on this CPU, {argument}", name.replace("-", ""), _instruction_sets(library))
    library.jaxops_select_isa(name.encode())


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        library = _open()
    except (OSError, AttributeError) as error:
        return f"the native CPU library is unavailable: {error}. {_REMEDY}"
    if forced := os.environ.get("JAXOPS_CPU_ISA", "").strip():
        _select(library, "JAXOPS_CPU_ISA", forced)
    return library


def why_unavailable() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def _library() -> ctypes.CDLL:
    library = _load()
    if isinstance(library, str):
        raise RuntimeError(library)
    return library


@functools.cache
def register(target: str) -> None:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(_library(), target)), platform="cpu")


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return _instruction_sets(_library())


def instruction_set() -> str:
    return _library().jaxops_active_isa().decode()


def use_instruction_set(name: str) -> None:
    """Switches the whole process, programs already compiled included."""
    _select(_library(), "the instruction set", name)


def xla_multiplies_bfloat16_faster() -> bool:
    """Our products are float32 multiply-adds, while XLA's can use bfloat16 matrix instructions."""
    if forced := os.environ.get("JAXOPS_CPU_BF16_PRODUCTS", "").strip():
        return checks.one_of("JAXOPS_CPU_BF16_PRODUCTS", forced, ("ffi", "xla")) == "xla"
    return bool(_library().jaxops_has_bfloat16_matrix_units())
