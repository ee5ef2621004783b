"""The library as nvcc and the linker left it."""
# ruff: noqa: ANN001, ANN002, ANN201

import collections
import ctypes
import os
import re
import subprocess

import jax
import pytest

from jaxops.backends.native import cuda, loader


def printed(*command):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_100", "sm_120"])
def test_kernels_stay_in_registers_and_move_16_bytes_at_a_time(library, architecture):
    code = printed("cuobjdump", "--dump-sass", "--gpu-architecture", architecture, library)
    kernels = re.findall(
        r"Function : \S*EpilogueKernel\S*ActivationE(\d)ELi(\d)E(.*?)\.{10}", code, re.DOTALL
    )
    assert sorted(kernel[:2] for kernel in kernels) == [(kind, size) for kind in "01234567" for size in "18"]
    for _, packet, body in kernels:
        instructions = collections.Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", body))
        assert not [name for name in instructions if re.match(r"(LDL|STL|ATOM\w*|REDG?)\b", name)]
        accesses = {name for name in instructions if re.match(r"(LDG?|STG?)\b", name)}
        assert {name[:3] for name in accesses} == {"LDG", "STG"}
        if packet == "8":
            assert all(".128" in name for name in accesses), accesses


def test_it_finds_every_symbol_without_a_driver(library):
    assert "libcublasLt.so" in printed("ldd", library)
    assert not re.search("not found|undefined symbol|libcuda.so", printed("ldd", "-r", library))
    assert ctypes.CDLL(str(library), os.RTLD_NOW).jaxops_interface_version() == loader._INTERFACE_VERSION


def test_it_never_allocates_or_waits_for_the_device(library):
    objects = [str(path) for path in library.parent.glob("cuda/CMakeFiles/jaxops_cuda.dir/*.o")]
    called = set(re.findall(r"U (cuda[A-Z]\w*)", printed("nm", "--undefined-only", *objects)))
    assert called == {
        "cudaDriverGetVersion",
        "cudaGetDevice",
        "cudaGetErrorString",
        "cudaLaunchKernel",
        "cudaMemcpyAsync",
        "cudaMemsetAsync",
    }


def test_jaxops_loads_it():
    assert cuda.is_built() and cuda.why_unavailable() is None


def test_the_real_handler_asks_xla_for_a_stream(library):
    handler = jax.ffi.pycapsule(ctypes.CDLL(str(library)).jaxops_cuda_linear_backward)
    jax.ffi.register_ffi_target("without_a_stream", handler, platform="cpu")
    with pytest.raises(jax.errors.JaxRuntimeError, match="Failed to get platform stream"):
        jax.ffi.ffi_call("without_a_stream", jax.ShapeDtypeStruct((1,), "f4"))().block_until_ready()
