"""Every GPU kernel, compiled for an H100. That needs JAX's CUDA plugin and ptxas, but no card."""

import functools
import re

import jax
import pytest

import jaxops
from tests.backends.pallas import targets
from tests.backends.pallas.programs import PROGRAMS, dropout, layer, step
from tests.constants import BF16

pytest.importorskip("jax_plugins.xla_cuda13")
pytestmark = pytest.mark.accelerator
# An H100's multiprocessor has 228 KiB, and keeps 1 KiB of it for each block.
SHARED_MEMORY_FOR_TWO_BLOCKS = 113 * 2**10


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives what the compiler wrote about each kernel. One that it has seen before isn't written again."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def dumps(program):
        text = targets.compiled(targets.H100, *program, "pallas_gpu").as_text()
        assert "mosaic_gpu" in text
        return lambda pattern: [path.read_text() for path in tmp_path.glob(pattern)]

    return dumps


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_spills_and_wide_accesses(build, name):
    read = build(PROGRAMS[name])
    assert read("*.ptxas")
    for report in read("*.ptxas"):
        assert "for 'sm_90a'" in report
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
        assert "Performance Loss" not in report  # As when ptxas has to serialise wgmma.
    for ptx in read("*.ptx"):
        assert "cp.async.bulk" in ptx
        assert not re.search(r"\b(atom|red)\.", ptx)  # Sums must come out the same each time.
        assert not re.search(r"\bmin\.f32", ptx)  # That one drops NaN.
        if "wgmma" not in ptx:
            assert "ld.shared.v4.b32" in ptx


@pytest.mark.parametrize("rows", [1024, 1027])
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
    text = targets.lowered(targets.H100, *program, "pallas_gpu").as_text()
    results = re.findall(r"mosaic_gpu.* -> \(?tensor<(\w+)>", text)
    if unclipped_result:
        assert unclipped and set(results) == {unclipped_result}
    else:
        assert "1x70x2x128xbf16" in results


@targets.as_if_proven()
def test_tidy_arrays_are_not_copied():
    for program in (step(jaxops.swiglu, (4096, 1024), (4096, 1024)), step(dropout, (4096, 1024))):
        assert targets.compiled(targets.H100, *program).memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize("x64", [False, True])
@targets.as_if_proven()
def test_the_default_compiles_inside_shard_map(x64):
    mesh = jax.sharding.Mesh(targets.devices(targets.H100), ("rows",))
    rows, whole = jax.P("rows"), jax.P()
    op = functools.partial(jaxops.linear, activation="gelu")
    sharded = jax.shard_map(op, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)
    with jax.enable_x64(x64):
        fn, arguments = step(sharded, (2048, 256), (256, 1024), ((1024,), BF16))
        placed = [spec.update(sharding=jax.NamedSharding(mesh, whole)) for spec in arguments]
        text = jax.jit(fn).trace(*placed).lower(lowering_platforms=("cuda",)).compile().as_text()
    assert "jaxops_linear_backward_epilogue" in text
