"""Compiles a program for a device that need not be there."""

import contextlib
import dataclasses
import functools
import re
import types
from unittest import mock

import jax
from jax._src.custom_partitioning import _custom_partitioning_partition
from jax.experimental import topologies
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh, make_single_device_sharding, use_abstract_mesh
from jaxlib import xla_client

import jaxops
from jaxops.backends import table
from jaxops.base import compat
from tests.support import ROOT

H100 = "cuda", AbstractDevice("NVIDIA H100", 132, "gpu")
B200 = "cuda", AbstractDevice("NVIDIA B200", 148, "gpu")
RTX_5090 = "cuda", AbstractDevice("NVIDIA GeForce RTX 5090", 170, "gpu")
# Each one's major compute capability, and the shared memory of a block, from NVIDIA's programming guide.
GPUS = {H100: (9, 227 * 2**10), B200: (10, 227 * 2**10), RTX_5090: (12, 99 * 2**10)}
V5E = "tpu", AbstractDevice("TPU v5 lite", 1, "tpu")
V6E = "tpu", AbstractDevice("TPU v6 lite", 1, "tpu")


@contextlib.contextmanager
def as_if_proven():
    """Lets the built-in rules alone choose the accelerator kernels, with no tuning file."""
    proven = tuple(dataclasses.replace(backend, is_proven=True) for backend in table.BACKENDS)
    with mock.patch("jaxops.dispatch.choice.BACKENDS", proven):
        jax.clear_caches()
        yield
    jax.clear_caches()


@contextlib.contextmanager
def with_cudnn():
    """An H100 with cuDNN 9.10.2, as far as JAX's own checks can tell. The caller may change either."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    card = types.SimpleNamespace(capability=(9, 0), version=91002)

    def is_at_least(least):
        return card.capability >= tuple(map(int, least.split(".")))

    with (
        mock.patch("jaxops.backends.devices.compute_capability", lambda: card.capability),
        mock.patch.multiple(
            cudnn, check_cudnn_version=lambda: card.version, check_compute_capability=is_at_least
        ),
    ):
        jax.clear_caches()
        yield card
    jax.clear_caches()


def pretending(target):
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=target[1]))


def lowered(target, fn, arguments, implementation=None):
    with pretending(target), jaxops.config(implementation):
        return jax.jit(fn).trace(*arguments).lower(lowering_platforms=target[:1])


def with_device_programs(text, count):
    """Adds what the compiler would get for each partitioned call, if first axes were split in so many."""
    for digest in set(re.findall(r'jaxops.digest = "(\w+)"', text)):
        partitioner = compat._partition_callbacks[digest].function.__self__
        operands, results = (
            [xla_client.Shape.array_shape(x.dtype, x.shape) for x in arrays.values()]
            for arrays in (partitioner.operands, partitioner.results)
        )
        whole, rank = xla_client.HloSharding.replicate(), operands[0].rank()
        shardings = [
            xla_client.HloSharding.iota_tile([count] + [1] * (rank - 1)),
            *[whole] * (len(operands) - 1),
        ]
        result = xla_client.Shape.tuple_shape(results)
        of_result = xla_client.HloSharding.tuple_sharding(result, [whole] * len(results))
        if len(results) == 1:
            result, of_result = results[0], whole
        program, *_ = _custom_partitioning_partition(operands, shardings, result, of_result, digest.encode())
        with mlir.make_ir_context():
            text += str(mlir.ir.Module.parse(program))
    return text


@functools.cache
def devices(target):
    if target in GPUS:
        major, shared_bytes = GPUS[target]
        description = (
            (ROOT / "bench/h100/card.txtpb")
            .read_text()
            .replace("cuda_compute_capability { major:9", f"cuda_compute_capability {{ major:{major}")
        )
        description = description.replace("optin:232448", f"optin:{shared_bytes}")
        return topologies.get_topology_desc(
            platform="cuda", target_config=description, topology="1x1x1"
        ).devices
    return topologies.get_topology_desc({V5E: "v5e:2x2", V6E: "v6e:2x2"}[target], "tpu").devices


def _as_default_device(target):
    card = types.SimpleNamespace(device_kind=target[1].device_kind, compute_capability=f"{GPUS[target][0]}.0")
    return mock.patch("jax.extend.backend.get_default_device", lambda: card)


def compiled(target, fn, arguments, implementation=None):
    sharding = make_single_device_sharding(devices(target)[0])
    placed = [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in arguments]
    # Mosaic GPU takes the architecture from the default device, and otherwise assumes Hopper.
    with _as_default_device(target) if target in GPUS else contextlib.nullcontext():
        return lowered(target, fn, placed, implementation).compile()
