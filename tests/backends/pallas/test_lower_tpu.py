"""Every TPU kernel, lowered for a v5e and a v6e. That runs Pallas's checks, and needs no libtpu."""

import functools

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

import jaxops
from tests.backends.pallas import targets
from tests.backends.pallas.programs import PROGRAMS, step

pytestmark = pytest.mark.long


@pytest.mark.parametrize("target", [targets.V5E, targets.V6E], ids=["v5e", "v6e"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers_with_a_cost_estimate_or_refuses_float16(target, name):
    lower = functools.partial(targets.lowered, target, *PROGRAMS[name], "pallas_tpu")
    if any(argument.dtype == "float16" for argument in PROGRAMS[name][1]):
        with pytest.raises(ValueError, match="the TPU kernels have no float16"):
            lower()
    else:
        kernels = [line for line in lower().as_text().splitlines() if "tpu_custom_call" in line]
        assert kernels and all("cost_estimate" in line for line in kernels)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "shard_map"])
@targets.as_if_proven()
def test_the_default_lowers_on_a_mesh(axis_type):
    mesh = AbstractMesh((4,), ("rows",), (axis_type,), abstract_device=targets.V5E[1])
    rows, whole = jax.P("rows"), jax.P()
    op = functools.partial(jaxops.linear, activation="gelu")
    if axis_type == AxisType.Auto:
        op = jax.shard_map(op, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)
    fn, arguments = step(op, (8192, 256), (256, 1024), (1024,))
    placed = [
        spec.update(sharding=jax.NamedSharding(mesh, layout))
        for spec, layout in zip(arguments, (rows, whole, whole, rows), strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(fn).trace(*placed).lower(lowering_platforms=("tpu",)).as_text()
    assert "jaxops_linear_backward_epilogue" in text
