"""Compiles a program for a device that need not be there."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, make_single_device_sharding, use_abstract_mesh

import jaxops
from jaxops.backends import table
from tests.support import ROOT

H100 = "cuda", AbstractDevice("NVIDIA H100", 132, "gpu")
V5E = "tpu", AbstractDevice("TPU v5 lite", 1, "tpu")
V6E = "tpu", AbstractDevice("TPU v6 lite", 1, "tpu")


@contextlib.contextmanager
def as_if_proven():
    """Lets the default take the accelerator kernels, as it will once they have run on such a device."""
    proven = tuple(dataclasses.replace(backend, is_proven=True) for backend in table.BACKENDS)
    with mock.patch("jaxops.dispatch.choice.BACKENDS", proven):
        jax.clear_caches()
        yield
    jax.clear_caches()


def pretending(target):
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=target[1]))


def lowered(target, fn, arguments, implementation=None):
    with pretending(target), jaxops.config(implementation):
        return jax.jit(fn).trace(*arguments).lower(lowering_platforms=target[:1])


@functools.cache
def devices(target):
    if target == H100:
        description = (ROOT / "bench/h100.txtpb").read_text()
        return topologies.get_topology_desc(
            platform="cuda", target_config=description, topology="1x1x1"
        ).devices
    return topologies.get_topology_desc({V5E: "v5e:2x2", V6E: "v6e:2x2"}[target], "tpu").devices


def compiled(target, fn, arguments, implementation=None):
    sharding = make_single_device_sharding(devices(target)[0])
    placed = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in arguments]
    return lowered(target, fn, placed, implementation).compile()
