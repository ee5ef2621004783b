"""The handler's checks, its caches and its handling of failures, run on the double."""
# ruff: noqa: ANN001, ANN003, ANN201

import concurrent.futures
import ctypes
import functools
import re

import jax
import numpy as np
import pytest

from jaxops.backends.native import cuda
from jaxops.backends.native.call import call
from jaxops.ops.linear import cpu
from jaxops.ops.linear.cuda import KERNELS, TARGET
from jaxops.ops.linear.stages import LinearBackward
from jaxops.ops.specs.samples import SampleSizes
from jaxops.tuning.device_check import table

pytestmark = pytest.mark.usefixtures("double")
X, W, OUT = (np.ones(shape, "f2") for shape in [(2, 3), (3, 4), (2, 4)])


def invoke(operands, results, workspace=(1024,), aliases=None, **attributes):
    types = {name: (like.shape, like.dtype) for name, like in results.items()}
    defaults = {"m": 2, "k": 3, "n": 4, "compute_dtype": "float16", "activation": "identity"}
    flags = dict.fromkeys(("transpose_x", "transpose_w", "tf32"), False)
    types["workspace"] = workspace, np.dtype("f4")
    return jax.block_until_ready(
        call(TARGET, operands, types, aliases, cuda.target, **(defaults | flags | attributes))
    )


@pytest.mark.parametrize(
    ("operands", "results", "attributes", "message"),
    [
        ({"dout": OUT, "w": X}, {"dx": X}, {}, "w must have shape [3, 4]; got [2, 3]"),
        ({"dout": OUT, "w": W.astype("f4")}, {"dx": X}, {}, "w must have the compute dtype"),
        ({"dout": OUT, "x": X.astype("f4")}, {"dw": W}, {}, "x must have the compute dtype"),
        ({"dout": OUT.astype("f4"), "w": W}, {"dx": X}, {}, "dout, must have the compute dtype"),
        (
            {"dout": OUT, "w": W},
            {"dx": X.astype("bfloat16")},
            {},
            "dx must have the compute dtype or float32",
        ),
        ({"dout": OUT, "x": X, "w_sum": W.astype("f4")}, {"dw": W}, {}, "w_sum must have dw's dtype"),
        (
            {"dout": OUT, "w": W, "preactivation": OUT},
            {"dx": X},
            {"activation": "relu"},
            "needs the result dz",
        ),
        ({"dout": OUT}, {"dbias": W[0]}, {"workspace": (8,)}, "over 256 bytes; got 32"),
        ({"dout": OUT}, {"dbias": W[0]}, {"workspace": ()}, "one axis; got []"),
    ],
)
def test_bad_calls(operands, results, attributes, message):
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT: {TARGET}: .*{re.escape(message)}"
    ):
        invoke(operands, results, **attributes)


@pytest.mark.parametrize("floats", [65, 64 + 3 * 256])
def test_a_small_workspace_takes_fewer_slices(floats):
    dout = np.ones((1000, 256), "f2")
    assert (invoke({"dout": dout}, {"dbias": dout[0]}, (floats,), m=1000, n=256)["dbias"] == 1000).all()


def test_accumulators_need_not_be_updated_in_place():
    assert (invoke({"dout": OUT, "x": X, "w_sum": W}, {"dw": W})["dw"] == 3).all()
    assert (invoke({"dout": OUT[:0], "x": X[:0], "w_sum": W}, {"dw": W}, m=0)["dw"] == 1).all()


FAILURES = {
    "cudaGetDevice": "cudaGetDevice: refused",
    "cudaLaunchKernel": "cudaLaunchKernel: refused",
    "cudaMemsetAsync": "cudaMemsetAsync: refused",
    "cudaMemcpyAsync": "cudaMemcpyAsync: refused",
    "cublasLtCreate": "CUBLAS_STATUS_NOT_INITIALIZED",
    "cublasLtMatmulAlgoGetHeuristic": "cublasLtMatmulAlgoGetHeuristic: CUBLAS_STATUS_NOT_SUPPORTED",
    "finding an algorithm": 'no algorithm for a product of 3 x 2 x 4 .* implementation="xla"',
    "starting on an old driver": "cudaGetDevice: .*; update NVIDIA's driver",
    "cublasLtMatmul": "cublasLtMatmul: CUBLAS_STATUS_INVALID_VALUE",
}


@pytest.mark.parametrize(("device", "function"), list(enumerate(FAILURES, 100)))
def test_every_failure_is_reported_and_leaves_no_trace(double, device, function):
    m = 0 if function.startswith("cudaMem") else 2
    operands = {"dout": OUT[:m], "x": X[:m]} | ({"w_sum": W} if function == "cudaMemcpyAsync" else {})
    run = functools.partial(invoke, operands, {"dw": W, "dbias": W[0]}, m=m)
    double.double_reset(device, False, function.encode())
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"INTERNAL: {TARGET}: .*{FAILURES[function]}"):
        run()
    double.double_reset(device, False, b"")
    assert (run()["dw"] == m + ("w_sum" in operands)).all()


def test_an_old_driver_is_named_before_anything_runs(double, library):
    assert cuda.why_driver_is_too_old(ctypes.CDLL(str(library))) is None
    assert cuda.why_driver_is_too_old(double) is None
    double.double_reset(0, False, b"updating the driver")
    assert re.search("built with CUDA 13, .* only CUDA 12.4. Update", cuda.why_driver_is_too_old(double))


def test_threads_share_one_handle_and_its_plans_on_each_device(double):
    operands = jax.device_put({"dout": OUT, "w": W})
    run = jax.jit(lambda operands: invoke(operands, {"dx": X})["dx"])
    for device in (1, 2):
        double.double_reset(device, False, b"")
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: (np.asarray(run(operands)) == 4).all(), range(64)))
        assert double.double_calls(b"cublasLtCreate") == 1
        assert double.double_calls(b"cublasLtMatmul") == 64
        # On a CPU the result is aligned to 64, 128 or 256 bytes, and each has its plan.
        assert 1 <= double.double_calls(b"cublasLtMatmulAlgoGetHeuristic") <= 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_public_ops_pass_their_check_on_it(monkeypatch, double, dtype):
    monkeypatch.setitem(cpu.KERNELS, LinearBackward, KERNELS[LinearBackward])
    monkeypatch.setattr(table, "LARGE", SampleSizes((32, 64), (67, 16), (9, 35), 32, 7))
    assert table.report(["ffi"], ["linear", "linear_grad"], [dtype])
    assert double.double_calls(b"cublasLtMatmul") > 0
