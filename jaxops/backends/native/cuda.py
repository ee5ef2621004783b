"""The native CUDA library, which is built only on request."""

import ctypes

from jaxops.backends.native.loader import Loader


def why_driver_is_too_old(library: ctypes.CDLL) -> str | None:
    """A toolkit's programs run on any driver of its major version. With no driver, we are only lowering."""
    driver, toolkit = library.jaxops_cuda_driver_version(), library.jaxops_cuda_toolkit_version()
    if not 0 < driver // 1000 < toolkit // 1000:
        return None
    return (
        f"the native CUDA library was built with CUDA {toolkit // 1000}, and the driver supports only "
        f"CUDA {driver // 1000}.{driver % 1000 // 10}. Update the driver, or build with an older toolkit."
    )


_LOADER = Loader(
    "CUDA",
    "JAXOPS_CUDA_LIBRARY",
    "With nvcc and cuBLAS installed, install jaxops again with `pip install --force-reinstall --no-deps "
    "--no-cache-dir -C cmake.define.JAXOPS_CUDA=ON` and the path or URL that you used.",
    why_driver_is_too_old,
)
why_unavailable, target, register_early = _LOADER.why_unavailable, _LOADER.target, _LOADER.register_early


def is_built() -> bool:
    """A library that is there but doesn't load deserves a warning. One that nobody asked for doesn't."""
    return _LOADER.path() is not None
