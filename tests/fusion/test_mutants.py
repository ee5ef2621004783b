"""Generated programs mean the same when fused. `--programs=2000` runs more of them."""

import collections
import functools

import jax
import numpy as np
import pytest

import jaxops
from jaxops.fusion.patterns import PATTERNS
from jaxops.ops.specs.float64 import f64
from tests.fusion.mutants.programs import Program, _scanned, _vmapped
from tests.fusion.mutants.regions import REGIONS
from tests.fusion.mutants.spellings import convolutional, experts
from tests.fusion.support import fusing

# A float32 policy changes no dtype, so any difference is the fusion's.
in_float32 = functools.partial(fusing, policy="c=f32")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("programs")))


@pytest.mark.long
def test_results_and_gradients_are_kept(seed):
    assert_kept(Program(seed), seed)


@pytest.mark.long
@pytest.mark.parametrize("number", range(24))
def test_experts_keep_results_and_gradients(number):
    program = Program(number, [experts])
    try:
        jax.eval_shape(program.step(), *program.inputs)
    except NotImplementedError:  # JAX's ragged_dot takes a vmap only over all its arguments.
        program.layers = [(_scanned if kind is _vmapped else kind, *rest) for kind, *rest in program.layers]
    assert_kept(program, number)


@pytest.mark.long
@pytest.mark.parametrize("number", range(30))
def test_convolutions_and_their_norms_keep_results_and_gradients(number):
    assert_kept(Program(number, [convolutional]), number)


@pytest.mark.long
@pytest.mark.usefixtures("small_tiles")
def test_tiling_keeps_results_and_gradients(seed, request):
    if seed % 4 == 3:
        request.getfixturevalue("as_on_an_accelerator")
    assert_kept(Program(seed, REGIONS), seed)


@pytest.mark.long
@pytest.mark.usefixtures("small_tiles")
def test_many_regions_are_tiled_and_many_are_not():
    programs = [Program(seed, REGIONS) for seed in range(60)]
    reports = [jaxops.explain(program.function(in_float32))(*program.inputs) for program in programs]
    assert 25 <= sum(any(fusion.op == "tiled" for fusion in report.fused) for report in reports) < 55


def assert_kept(program, seed):
    # XLA may compute an array twice, once with an FMA. Its maximum then has a gradient of NaN.
    jit = functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": "fusion"})
    got, wanted = (jit(step)(*program.inputs) for step in (program.step(in_float32), program.step()))
    # As text, since an Auto mesh is no part of a result's meaning.
    assert str(jax.tree.map(jax.typeof, got)) == str(jax.tree.map(jax.typeof, wanted))
    for ours, plain in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        # Inputs are near 1, and so are the terms of a gradient that cancels to 0.
        np.testing.assert_allclose(f64(ours), f64(plain), rtol=0, atol=1e-4 * max(np.abs(plain).max(), 1))
    in_16_bits = jax.eval_shape(program.step(fusing), *program.inputs)
    assert jax.tree.map(np.shape, in_16_bits) == jax.tree.map(np.shape, wanted)
    if seed % 100 == 99:
        jax.clear_caches()  # Each compiled program holds memory maps, and a process may have only so many.


@pytest.mark.long
def test_many_programs_fuse_and_many_do_not():
    counts = collections.Counter()
    for program in [
        *map(Program, range(80)),
        *(Program(seed, [experts]) for seed in range(3)),
        *(Program(seed, [convolutional]) for seed in range(8)),
    ]:
        report = jaxops.explain(program.function(in_float32))(*program.inputs)
        counts.update({fusion.op for fusion in report.fused})
    assert set(counts) == {pattern.op for pattern in PATTERNS} | {"batch_norm", "group_norm"}
    assert 5 <= counts["dot_product_attention"] < 20 and 5 <= counts["linear_cross_entropy"] < 20
