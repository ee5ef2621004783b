"""The native CPU library, and its choice of instruction set."""

import contextlib
import ctypes
import functools
import os

from jaxops.backends.native.loader import Loader
from jaxops.base import validate

_LOADER = Loader(
    "cpu",
    "JAXOPS_LIBRARY",
    "Install a C++17 compiler (g++ or clang++), then install jaxops again with "
    "`pip install --force-reinstall --no-deps --no-cache-dir` and the path or URL that you used.",
)
why_unavailable = _LOADER.why_unavailable


def _instruction_sets(library: ctypes.CDLL) -> list[str]:
    names: list[str] = []
    while name := library.jaxops_available_isa(len(names)):
        names.append(name.decode())
    return names


def _select(library: ctypes.CDLL, argument: str, name: str) -> None:
    name = validate.one_of(f"on this CPU, {argument}", name.replace("-", ""), _instruction_sets(library))
    library.jaxops_select_isa(name.encode())


def _configured(library: ctypes.CDLL) -> ctypes.CDLL:
    for text in (library.jaxops_available_isa, library.jaxops_active_isa):
        text.restype = ctypes.c_char_p
    if forced := os.environ.get("JAXOPS_CPU_ISA", "").strip():
        _select(library, "JAXOPS_CPU_ISA", forced)
    return library


@functools.cache
def _library() -> ctypes.CDLL:
    return _configured(_LOADER.library())


def register_early() -> None:
    if library := _LOADER.register_early():
        with contextlib.suppress(ValueError):  # The first use raises it.
            _configured(library)


def target(handler: str) -> str:
    _library()  # The instruction set is chosen before any kernel runs.
    return _LOADER.target(handler)


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return _instruction_sets(_library())


def instruction_set() -> str:
    return _library().jaxops_active_isa().decode()


def use_instruction_set(name: str) -> None:
    """Switches the whole process, programs already compiled included."""
    _select(_library(), "the instruction set", name)


def multiplies_pairs() -> bool:
    """Whether our bfloat16 products take two elements of the contraction in each multiply-add."""
    return bool(_library().jaxops_multiplies_pairs())


def multiplies_int8_faster() -> bool:
    return bool(_library().jaxops_multiplies_int8_faster())


def xla_multiplies_bfloat16_faster() -> bool:
    """Our products are float32 multiply-adds, while XLA's can use bfloat16 matrix instructions."""
    if forced := os.environ.get("JAXOPS_CPU_BF16_PRODUCTS", "").strip():
        return validate.one_of("JAXOPS_CPU_BF16_PRODUCTS", forced, ("ffi", "xla")) == "xla"
    return bool(_library().jaxops_has_bfloat16_matrix_units())
