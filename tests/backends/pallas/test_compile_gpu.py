"""Every GPU kernel, compiled for Hopper and Blackwell. That needs JAX's CUDA plugin, but no card."""

import functools
import os
import re

import jax
import pytest

import jaxops
from tests.backends.pallas import targets
from tests.backends.pallas.programs import PROGRAMS, dropout, layer, step
from tests.constants import BF16

pytest.importorskip("jax_plugins.xla_cuda13")
pytestmark = pytest.mark.accelerator
# Mosaic keeps to the first architecture that a process compiles for, so each needs a run of its own.
TARGET = getattr(targets, os.environ.get("COMPILE_FOR", "H100"))
IS_HOPPER = TARGET == targets.H100
# Each way to tile, and the programs that need the most shared memory.
ONE_OF_EACH_KIND = [
    "gated float32",
    "gated 1-D",
    "glu",
    "divide row",
    "divide column",
    "dropout",
    "linear any rows",
]
# An H100's multiprocessor has 228 KiB, and keeps 1 KiB of it for each block.
SHARED_MEMORY_FOR_TWO_BLOCKS = 113 * 2**10


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives what the compiler wrote about each kernel. One that it has seen before isn't written again."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def dumps(program):
        text = targets.compiled(TARGET, *program, "pallas_gpu").as_text()
        assert "mosaic_gpu" in text
        return lambda pattern: [path.read_text() for path in tmp_path.glob(pattern)]

    return dumps


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ONE_OF_EACH_KIND else pytest.mark.long) for name in PROGRAMS],
)
def test_no_spills_and_wide_accesses(build, name):
    read, (major, shared_bytes) = build(PROGRAMS[name]), targets.GPUS[TARGET]
    assert read("*.ptxas") and read("*.resources.txt")
    for resources in read("*.resources.txt"):
        assert int(re.search(r"smem_scratch_bytes=(\d+)", resources)[1]) <= shared_bytes
    for report in read("*.ptxas"):
        assert f"for 'sm_{major}0a'" in report
        assert ", 0 bytes spill stores, 0 bytes spill loads" in report
        # For sm_120, some toolchains give 8 bytes of stack to every one of these kernels, however small.
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 8 * (major == 12)
        assert "Performance Loss" not in report  # As when ptxas has to serialise wgmma.
    for ptx in read("*.ptx"):
        assert "cp.async.bulk" in ptx
        assert not re.search(r"\b(atom|red)\.", ptx)  # Sums must come out the same each time.
        assert not re.search(r"\bmin\.f32", ptx)  # That one drops NaN.
        if "wgmma" not in ptx:
            assert re.search(r"ld\.shared\.(v4\.b32|v2\.b64)", ptx)  # 16 bytes at once.


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper has wgmma")
@pytest.mark.parametrize("rows", [1024, 1027, 4096, 4099])
def test_the_product_is_a_pipeline_of_wgmma_and_two_blocks_fit(build, rows):
    read = build(layer(rows, 512, 1536))
    (ptx,), (resources,) = read("*linear_forward_[0-9]*.ptx"), read("*linear_forward_[0-9]*.resources.txt")
    assert "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16" in ptx
    assert "cp.async.bulk.tensor" in ptx
    assert int(re.search(r"smem_scratch_bytes=(\d+)", resources)[1]) <= SHARED_MEMORY_FOR_TWO_BLOCKS


@pytest.mark.parametrize(
    ("program", "unclipped_result"),
    [
        (step(jaxops.glu, (70, 128)), None),
        (step(jaxops.multiply, (3, 70, 128), (3, 1, 128)), "3x96x128xbf16"),
        (step(dropout, (3, 70, 128), broadcast_dims=(0,)), "3x96x128xbf16"),
    ],
)
def test_a_store_that_is_not_clipped_stays_out_of_its_neighbours(build, program, unclipped_result):
    """The interpreter clips every store, so only the machine code can show this."""
    unclipped = [ptx for ptx in build(program)("*.ptx") if "cp.async.bulk.global.shared" in ptx]
    text = targets.lowered(TARGET, *program, "pallas_gpu").as_text()
    results = re.findall(r"mosaic_gpu.* -> \(?tensor<(\w+)>", text)
    if unclipped_result:
        assert unclipped and set(results) == {unclipped_result}
    else:
        assert "1x70x2x128xbf16" in results


@targets.as_if_proven()
def test_tidy_arrays_are_not_copied():
    for program in (step(jaxops.swiglu, (4096, 1024), (4096, 1024)), step(dropout, (4096, 1024))):
        assert targets.compiled(TARGET, *program).memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize("x64", [False, True])
@targets.as_if_proven()
def test_the_default_compiles_inside_shard_map(x64):
    mesh = jax.sharding.Mesh(targets.devices(TARGET), ("rows",))
    rows, whole = jax.P("rows"), jax.P()
    op = functools.partial(jaxops.linear, activation="gelu")
    sharded = jax.shard_map(op, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)
    with jax.enable_x64(x64):
        fn, arguments = step(sharded, (2048, 256), (256, 1024), ((1024,), BF16))
        placed = [spec.update(sharding=jax.NamedSharding(mesh, whole)) for spec in arguments]
        text = jax.jit(fn).trace(*placed).lower(lowering_platforms=("cuda",)).compile().as_text()
    assert "jaxops_linear_backward_epilogue" in text
