"""Which kernels the default takes on each accelerator, and the reasons that `explain` gives."""

import functools
import re
import types
from unittest import mock

import jax
import pytest
from jax.sharding import AbstractDevice

import jaxops
from jaxops.ops.specs.samples import HUGE, MATRIX
from tests.backends.pallas import targets
from tests.backends.pallas.programs import PROGRAMS, dropout, layer, step
from tests.constants import F16, F32
from tests.support import run_python

GPU_KERNELS_RUN = jax.__version_info__ >= (0, 11, 2)
needs_mosaic_gpu = pytest.mark.skipif(not GPU_KERNELS_RUN, reason="the GPU kernels need JAX 0.11.2")
H100, V5E = pytest.param(targets.H100, id="h100", marks=needs_mosaic_gpu), pytest.param(targets.V5E, id="v5e")
PALLAS = {targets.H100: "pallas_gpu", targets.V5E: "pallas_tpu"}
SWIGLU = step(jaxops.swiglu, MATRIX, MATRIX)


@pytest.fixture(autouse=True)
def no_cuda_library(monkeypatch):
    monkeypatch.setattr("jaxops.backends.native.cuda.is_built", lambda: False)


@pytest.fixture
def proven():
    with targets.as_if_proven():
        yield


def explained(target, program, implementation=None):
    with targets.pretending(target), jaxops.config(implementation):
        return jaxops.explain(program[0], platform=target[0])(*program[1]).kernels


@pytest.mark.parametrize("target", [H100, V5E])
@pytest.mark.parametrize(
    "name", ["gated silu", "gated 1-D", "glu", "multiply row", "dropout", "linear any rows"]
)
@pytest.mark.usefixtures("proven")
def test_large_inputs_take_the_memory_bound_kernels_and_explain_agrees(target, name):
    rows = explained(target, PROGRAMS[name])
    for row in rows:
        expected = "xla" if row.op == "multiply_forward" else PALLAS[target]
        assert row.implementation == expected
    text = targets.lowered(target, *PROGRAMS[name]).as_text()
    assert len(re.findall(r"custom_call @(?:mosaic_gpu|tpu_custom_call)", text)) == sum(
        row.calls for row in rows if row.implementation != "xla"
    )


@pytest.mark.parametrize(
    ("target", "program", "why"),
    [
        (targets.H100, step(jaxops.swiglu, (64, 64), (64, 64)), "under 1048576 elements"),
        (targets.H100, step(jaxops.swiglu, (0, 64), (0, 64)), "under 1048576 elements"),
        (targets.H100, step(jaxops.multiply, (4096, 1001), (1001,)), "can't tile 4096 rows of 1001"),
        (targets.H100, step(jaxops.multiply, (2**17, 16), (16,)), "leave much of each 32x128 tile empty"),
        (targets.H100, step(jaxops.multiply, (8, 512, 512), (512, 512)), "only the leading axes"),
        (targets.H100, step(dropout, MATRIX, broadcast_dims=(1,)), "can't share the mask's hashes"),
        (targets.H100, step(jaxops.swiglu, (2**31 + 5,), (2**31 + 5,)), r"32-bit indices .* \(2147483653,\)"),
        (
            ("cuda", AbstractDevice("NVIDIA A100-SXM4-80GB", 108, "gpu")),
            SWIGLU,
            "Hopper .* this is NVIDIA A100",
        ),
        (
            ("cuda", AbstractDevice("NVIDIA RTX 5000 Ada Generation", 100, "gpu")),
            SWIGLU,
            "9.0 or more .* Ada",
        ),
        (("rocm", AbstractDevice("AMD Instinct MI300X", 304, "gpu")), SWIGLU, "no kernels for rocm"),
        (("tpu", AbstractDevice("TPU v3", 2, "tpu")), SWIGLU, "v5 or newer, and this is TPU v3"),
        (targets.V5E, step(jaxops.swiglu, (MATRIX, F16), (MATRIX, F16)), "the TPU kernels have no float16"),
        (targets.V5E, step(jaxops.glu, (8192, 1000)), "halves of 500 columns"),
    ],
)
@pytest.mark.usefixtures("proven")
def test_a_fallback_has_its_reason(target, program, why):
    if target == targets.H100 and not GPU_KERNELS_RUN:
        why = "need JAX 0.11.2 or newer"
    rows = explained(target, program)
    assert {row.implementation for row in rows} == {"xla"}
    assert re.search(why, rows[-1].why)
    assert "custom_call" not in targets.lowered(target, *program).as_text()


@pytest.mark.parametrize("target", [H100, V5E])
@pytest.mark.usefixtures("proven")
def test_more_than_2_to_the_31_elements_stay_in_the_kernel(target):
    assert {row.implementation for row in explained(target, step(jaxops.swiglu, HUGE, HUGE))} == {
        PALLAS[target]
    }


@pytest.mark.parametrize("target", [H100, V5E])
@pytest.mark.usefixtures("proven")
def test_a_product_with_no_activation_runs_only_when_named(target):
    program = layer(1024, 128, 1024, activation=None)
    assert "needs no second pass" in explained(target, program)[0].why
    assert (explained(target, program, PALLAS[target])[0].implementation) == PALLAS[target]


@needs_mosaic_gpu
@pytest.mark.parametrize(
    ("program", "why"),
    [(layer(64, 64, 64, F32), "not float32"), (layer(64, 72, 64), "K in multiples of 64, not 72")],
)
def test_a_product_that_wgmma_cannot_take_keeps_our_epilogue_and_says_so(program, why):
    row = explained(targets.H100, program, "pallas_gpu")[0]
    assert row.implementation == "pallas_gpu" and why in row.why


@needs_mosaic_gpu
@pytest.mark.parametrize(("capability", "has_wgmma"), [("9.0", True), ("10.3", False), ("12.0", False)])
def test_an_attached_card_is_known_by_its_compute_capability(monkeypatch, capability, has_wgmma):
    card = types.SimpleNamespace(device_kind="NVIDIA Graphics Device", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    fn, arguments = layer(1024, 128, 1024, implementation="pallas_gpu")
    forward, backward = jaxops.explain(fn, platform="cuda")(*arguments).kernels
    assert forward.implementation == backward.implementation == "pallas_gpu"
    assert forward.why.endswith(f"9.0, and this is {capability}") != has_wgmma
    card.device_kind, card.compute_capability = "NVIDIA H100 look-alike", "8.6"
    with pytest.raises(ValueError, match=r"9\.0 or more .* look-alike"):
        jaxops.explain(fn, platform="cuda")(*arguments)


@pytest.mark.parametrize(
    ("name", "has_bfloat16"),
    [
        *((name, True) for name in ("A10G", "A40", "RTX A6000", "GeForce RTX 3090 Ti", "L4", "B200")),
        *((name, False) for name in ("T4", "GeForce RTX 2080", "Quadro RTX 5000", "Quadro RTX 4000")),
    ],
)
def test_a_described_card_is_known_by_its_name(monkeypatch, name, has_bfloat16):
    monkeypatch.setattr("jaxops.backends.native.cuda.why_unavailable", lambda: None)
    target, program = ("cuda", AbstractDevice(f"NVIDIA {name}", 80, "gpu")), layer(1024, 128, 1024)
    if has_bfloat16:
        assert explained(target, program, "ffi")[-1].implementation == "ffi"
    else:
        with pytest.raises(ValueError, match=rf"8\.0 or more, and this is NVIDIA {name}"):
            explained(target, program, "ffi")


@needs_mosaic_gpu
@pytest.mark.parametrize(
    "program",
    [
        step(jaxops.swiglu, *[(1024, 1024)] * 2),
        step(jaxops.multiply, (2048, 512), (512,)),
        layer(1024, 128, 1280),
    ],
)
def test_the_smallest_launches_that_pay_fill_the_card(monkeypatch, program):
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr(mosaic_gpu, "kernel", kernel := mock.Mock(wraps=mosaic_gpu.kernel))
    targets.lowered(targets.H100, *program, "pallas_gpu")
    assert min(call.kwargs["grid"][0] for call in kernel.call_args_list) >= 132


def test_row_sums_leave_a_tpu_kernel_as_rows():
    text = targets.lowered(
        targets.V5E, *step(jaxops.multiply, (4096, 1024), (4096, 1)), "pallas_tpu"
    ).as_text()
    assert re.search(r"tpu_custom_call.* -> .*tensor<1x2x1x4096xf32>", text)


@pytest.mark.parametrize(
    ("target", "implementation", "program", "why"),
    [
        (("cuda", AbstractDevice("NVIDIA A100", 108, "gpu")), "pallas_gpu", SWIGLU, "this is NVIDIA A100"),
        (targets.V5E, "pallas_tpu", layer(8, 8, 8, F16), "no float16"),
        (targets.H100, "ffi", SWIGLU, "it has no ffi kernel for cuda"),
    ],
)
def test_a_named_implementation_raises(target, implementation, program, why):
    with pytest.raises(ValueError, match=f"implementation='{implementation}' can't run .*{why}"):
        targets.lowered(target, *program, implementation)


@needs_mosaic_gpu
@pytest.mark.usefixtures("proven")
def test_the_cuda_call_comes_first_once_it_is_built(monkeypatch):
    monkeypatch.setattr("jaxops.backends.native.cuda.is_built", lambda: True)
    monkeypatch.setattr("jaxops.backends.native.cuda.why_unavailable", lambda: None)
    chosen = functools.partial(explained, targets.H100, layer(1024, 128, 1024))
    assert [row.implementation for row in chosen()] == ["pallas_gpu", "ffi"]
    assert [row.implementation for row in chosen("ffi")] == ["xla", "ffi"]
    assert {row.implementation for row in explained(targets.H100, SWIGLU)} == {"pallas_gpu"}


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="a TPU is attached")
@pytest.mark.usefixtures("proven")
def test_with_no_device_explain_says_what_it_assumes_and_lowering_assumes_nothing():
    fn, arguments = SWIGLU
    for row in jaxops.explain(fn, platform="tpu")(*arguments).kernels:
        assert row.implementation == "pallas_tpu" and "no tpu device is attached" in row.why
    assert "custom_call" not in jax.jit(fn).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("target", [H100, V5E])
@pytest.mark.parametrize("name", ["gated silu", "multiply row", "dropout", "linear any rows"])
def test_without_a_tuning_file_no_kernel_of_ours_is_an_accelerators_default(target, name, monkeypatch):
    monkeypatch.setattr("jaxops.backends.native.cuda.is_built", lambda: True)
    rows = explained(target, PROGRAMS[name])
    assert {row.implementation for row in rows} == {"xla"} and "python -m jaxops tune" in rows[-1].why
    assert "custom_call" not in targets.lowered(target, *PROGRAMS[name]).as_text()
    assert explained(target, PROGRAMS[name], PALLAS[target])[-1].implementation == PALLAS[target]


@pytest.mark.long
def test_a_cpu_program_never_imports_pallas():
    program = (
        "import sys, jax.numpy as jnp, jaxops; jaxops.swiglu(jnp.ones(4096), jnp.ones(4096)); "
        "print([name for name in sys.modules if 'experimental.pallas' in name])"
    )
    assert run_python("-c", program, JAX_PLATFORMS="cpu").stdout.strip() == "[]"
