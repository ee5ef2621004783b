"""Every TPU kernel, compiled for a v5e and a v6e. `make compile-tpu` runs this with no network."""

import functools
import os

import jax
import pytest

import jaxops
from jaxops.base import compat
from tests.backends.pallas import targets
from tests.backends.pallas.programs import PROGRAMS, dropout, step

pytestmark = [
    pytest.mark.accelerator,
    # TPU_SKIP_MDS_QUERY would prove nothing: JAX sets it on any machine without a TPU.
    pytest.mark.skipif(
        not os.environ.get("JAXOPS_TEST_OFFLINE"), reason="with a network, libtpu may call a metadata server"
    ),
]
each_chip = pytest.mark.parametrize("target", [targets.V5E, targets.V6E], ids=["v5e", "v6e"])


@pytest.fixture(autouse=True)
def installed_libtpu():
    with compat.lowering_for_installed_libtpu():
        yield


@each_chip
@pytest.mark.parametrize("name", [name for name in PROGRAMS if "float16" not in name])
def test_fits_vmem_and_has_a_cost_estimate(target, name):
    if "huge" in name and target == targets.V5E:
        pytest.skip("its arrays don't fit in a v5e's memory")
    lines = targets.compiled(target, *PROGRAMS[name], "pallas_tpu").as_text().splitlines()
    kernels = [line for line in lines if "tpu_custom_call" in line]
    assert kernels and all("cost_estimate" in line for line in kernels)


@each_chip
@pytest.mark.parametrize(
    "program",
    [
        step(jaxops.swiglu, (8, 4096, 1024), (8, 4096, 1024)),
        step(jaxops.swiglu, (2**25,), (2**25,)),
        step(jaxops.glu, (8, 4096, 2048)),
        step(jaxops.multiply, (8, 4096, 1024), (1024,)),
        step(dropout, (8, 4096, 1024)),
    ],
)
@targets.as_if_proven()
def test_tidy_arrays_are_not_copied(target, program):
    compiled = targets.compiled(target, *program)
    assert "tpu_custom_call" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, None], ids=["explicit", "shard_map"])
@targets.as_if_proven()
def test_the_default_compiles_on_a_mesh_and_gathers_nothing(axis_type):
    mesh = jax.sharding.Mesh(
        targets.devices(targets.V5E), ("rows",), (axis_type or jax.sharding.AxisType.Auto,)
    )
    rows, whole = jax.P("rows"), jax.P()
    op = functools.partial(jaxops.linear, activation="gelu")
    sharded = op if axis_type else jax.shard_map(op, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)
    fn, arguments = step(sharded, (8192, 256), (256, 1024), (1024,))
    placed = [
        spec.update(sharding=jax.NamedSharding(mesh, layout))
        for spec, layout in zip(arguments, (rows, whole, whole, rows), strict=True)
    ]
    text = jax.jit(fn).trace(*placed).lower(lowering_platforms=("tpu",)).compile().as_text()
    assert "jaxops_linear_backward_epilogue" in text and "all-gather" not in text
