"""Finds and loads a native library."""

import collections
import ctypes
import dataclasses
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jaxlib.version

_INTERFACE_VERSION = 4  # The twin of jaxops_interface_version() in ffi/cpu/handlers/call.cc.


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@dataclasses.dataclass(frozen=True)
class Loader:
    platform: str  # "cpu" or "CUDA", as XLA's registry spells them.
    variable: str  # Of the environment. It overrides the library's path.
    remedy: str
    why_not_this_machine: Callable[[ctypes.CDLL], str | None] = lambda library: None

    def path(self) -> Path | None:
        if override := os.environ.get(self.variable, "").strip():
            return Path(override)
        # Python started in a checkout imports the sources there, while the library is in site-packages.
        folders = [Path(__file__).parents[2], *(Path(entry, "jaxops") for entry in sys.path)]
        paths = (folder / f"libjaxops_{self.platform.lower()}.so" for folder in folders)
        return next((path for path in paths if path.is_file()), None)

    def why_unavailable(self) -> str | None:
        library = _load(self)
        return library if isinstance(library, str) else None

    def library(self) -> ctypes.CDLL:
        library = _load(self)
        if isinstance(library, str):
            raise RuntimeError(library)
        return library

    def target(self, handler: str) -> str:
        """The name that XLA knows the handler by."""
        return handler + _register(self, self.library())

    def register_early(self) -> ctypes.CDLL | None:
        """On import. Whatever is wrong is reported later, when a program needs the library."""
        try:
            _register(self, library := _open(self.path()))
        except (OSError, AttributeError):
            return None
        return library


def _open(path: Path | None) -> ctypes.CDLL:
    if path is None:
        raise OSError("it was not built when jaxops was installed")
    library = ctypes.CDLL(str(path))
    if library.jaxops_interface_version() != _INTERFACE_VERSION:
        raise OSError(f"{path} was built from another version of jaxops")
    library.jaxops_jaxlib_version.restype = ctypes.c_char_p
    # Registering a handler from newer headers would take JAX's whole back end down.
    built_with, running = library.jaxops_jaxlib_version().decode(), jaxlib.version.__version__
    if _release(built_with) > _release(running):
        raise OSError(f"{path} was built for jaxlib {built_with} or newer, and this is {running}")
    return library


@functools.cache
def _load(loader: Loader) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        library = _open(loader.path())
        return loader.why_not_this_machine(library) or library
    except (OSError, AttributeError) as error:
        return f"the native {loader.platform.upper()} library is unavailable: {error}. {loader.remedy}"


# For each library that XLA has been told of, by its handle: the suffix of its handlers' names.
_suffixes: dict[Loader, dict[int, str]] = collections.defaultdict(dict)


def _register(loader: Loader, library: ctypes.CDLL) -> str:
    """Tells XLA of all its handlers, which starts no back end. Returns their suffix."""
    suffixes = _suffixes[loader]
    if library._handle not in suffixes:
        # XLA takes each name once, and the variable may name another library after the import.
        suffix = "_late" * len(suffixes)
        library.jaxops_handler_name.restype = ctypes.c_char_p
        for name in itertools.takewhile(bool, map(library.jaxops_handler_name, itertools.count())):
            handler = jax.ffi.pycapsule(getattr(library, name.decode()))
            jax.ffi.register_ffi_target(name.decode() + suffix, handler, platform=loader.platform)
        suffixes[library._handle] = suffix
    return suffixes[library._handle]
