"""The native CUDA library, which is built only on request."""

import jax

from jaxops.backends.native.loader import Loader

_LOADER = Loader(
    "CUDA",
    "JAXOPS_CUDA_LIBRARY",
    "With nvcc and cuBLAS installed, install jaxops again with `pip install --force-reinstall --no-deps "
    "--no-cache-dir -C cmake.define.JAXOPS_CUDA=ON` and the path or URL that you used.",
)
_OLDEST_CAPABILITY = 8.0  # The first that multiplies bfloat16.
why_unavailable, target, register_early = _LOADER.why_unavailable, _LOADER.target, _LOADER.register_early


def is_built() -> bool:
    """A library that is there but doesn't load deserves a warning. One that nobody asked for doesn't."""
    return _LOADER.path() is not None


def why_card_is_too_old() -> str | None:
    try:
        cards = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None  # The program is being lowered for another machine.
    oldest = min(float(card.compute_capability) for card in cards)
    if oldest < _OLDEST_CAPABILITY:
        return f"the CUDA kernels need compute capability {_OLDEST_CAPABILITY} or more; got {oldest}"
    return None
