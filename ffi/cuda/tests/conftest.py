"""These tests need the libraries that `.ci/cuda` builds, and it runs them."""

import ctypes
import os
from pathlib import Path

import jax
import pytest

from jaxops.ops.linear.cuda import TARGET


@pytest.fixture(scope="session")
def library() -> Path:
    return Path(os.environ["JAXOPS_CUDA_LIBRARY"])


@pytest.fixture(scope="session")
def loaded_double(library: Path) -> ctypes.CDLL:
    double = ctypes.CDLL(str(library.with_stem("libjaxops_cuda_double")))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(double.double_linear_backward), platform="cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # XLA only casts and reshapes here.
    return double


@pytest.fixture
def double(loaded_double: ctypes.CDLL) -> ctypes.CDLL:
    """With it, the CUDA kernel runs on the CPU."""
    loaded_double.double_reset(0, False, b"")
    return loaded_double
