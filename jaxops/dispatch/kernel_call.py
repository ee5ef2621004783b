"""The primitive that stands for "this stage's kernel, whose meaning is its reference".

The reference gives it shapes and derivatives. The kernel is chosen when lowering, per platform.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops.backends import devices
from jaxops.backends.shards import Shards
from jaxops.backends.stage import Arrays, Avals, Stage
from jaxops.backends.table import BACKENDS
from jaxops.base import compat
from jaxops.base.packed import is_packed
from jaxops.base.settings import Settings
from jaxops.dispatch.batching import Maps, batch, looped, mapped_labels, one_example, vectorised
from jaxops.dispatch.choice import Choice, choose
from jaxops.dispatch.packed import (
    Packings,
    WithPacked,
    as_read_by,
    flattened,
    folded,
    owner,
    with_packed_labels,
    with_partial_blocks,
)
from jaxops.dispatch.partition import Partitioner, UnfitShardError, finest_mesh
from jaxops.dispatch.site import Site
from jaxops.dispatch.tangents import jvp_of_perturbed

# Below this many elements in its largest operand, an example is cheaper as part of XLA's batched code.
_LOOP_THRESHOLD = 16384


@dataclasses.dataclass(frozen=True)
class KernelCall:
    stage: Stage
    names: tuple[str, ...]
    settings: Settings
    maps: Maps = ()
    packings: Packings = ()

    def __repr__(self) -> str:
        return f"{self.stage.name}({', '.join(self.names)}) -> {', '.join(self.stage.results)}"

    def example(self, avals: Sequence[Any]) -> Avals:
        """The stage's operands, without the axes of any maps."""
        return folded(one_example(dict(zip(self.names, avals, strict=True)), self.maps), self.packings)

    def _operands(self, arrays: Arrays, choice: Choice | None, platform: str | None) -> Arrays:
        is_native = choice is not None and (choice.implementation, platform) == ("ffi", "cpu")
        return as_read_by(choice.kernel if choice else None, folded(arrays, self.packings), is_native)

    def choose(self, avals: Sequence[Any], site: Site) -> Choice:
        example = self.example(avals)
        choice = choose(self.stage, example, self.settings, site)
        if self.maps and choice.implementation != "xla" and not self.settings.implementation:
            largest = max(math.prod(operand.shape) for operand in example.values())
            if largest < _LOOP_THRESHOLD:
                by_xla = choose(self.stage, example, Settings("xla"), site)
                return dataclasses.replace(by_xla, why="this vmap would need a call per small example")
        return choice

    def evaluate(
        self, *operands: Array, choice: Choice | None = None, platform: str | None = None
    ) -> list[Array]:
        """Without a choice of kernel, by the reference."""
        function = functools.partial(choice.kernel.run, self.stage) if choice else self.stage.reference
        mapped = looped if choice and choice.implementation != "xla" else vectorised
        arrays = dict(zip(self.names, operands, strict=True))
        results = mapped(
            lambda example: function(self._operands(example, choice, platform)), self.maps, arrays
        )
        return [results[name] for name in self.stage.results]

    def on_shards(self, choice: Choice, operands: Arrays, shards: Shards) -> Arrays:
        def run(stage: Stage, operands: Arrays) -> Arrays:
            if shards.axes and choice.kernel.why_unsupported(stage, operands):
                raise UnfitShardError
            with compat.default_flags() if choice.kernel.needs_plain_jax else contextlib.nullcontext():
                return choice.kernel.run(stage, operands)

        mapped = vectorised if choice.implementation == "xla" else looped
        return mapped(
            lambda example: self.stage.on_shards(
                run, self._operands(example, choice, shards.platform), shards
            ),
            self.maps,
            operands,
        )


kernel_p = Primitive("jaxops_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(xla.apply_primitive, kernel_p))


def run(settings: Settings, stage: Stage, operands: Arrays) -> Arrays:
    """Runs a stage on those of the operands that it reads."""
    arrays, packings = flattened({name: operand for name, operand in operands.items() if stage.reads(name)})
    results = kernel_p.bind(*arrays.values(), call=KernelCall(stage, tuple(arrays), settings, (), packings))
    return dict(zip(stage.results, results, strict=True))


reference_jaxpr = jax.make_jaxpr(KernelCall.evaluate, static_argnums=0)


@kernel_p.def_abstract_eval
def _abstract_eval(*avals: Any, call: KernelCall) -> list[Any]:
    return [aval.update(weak_type=False) for aval in reference_jaxpr(call, *avals).out_avals]


def _lower(platform: str | None, ctx: Any, *operands: Any, call: KernelCall) -> Any:
    module = ctx.module_context
    site = Site(
        platform or (ctx.platforms or module.platforms)[0],
        shards=_shards(module.axis_context),
        is_in_shard_map=isinstance(module.axis_context, mlir.SPMDAxisContext),
        exported=module.lowering_parameters.for_export,
        lowering=True,
    )
    with devices.on_mesh_of(ctx.avals_in):
        choice = call.choose(ctx.avals_in, site)
        if choice.is_partitioned:
            return _lower_partitioned(ctx, operands, call, choice, site)
        return _lower_whole(ctx, operands, call, choice, site)


def _lower_partitioned(ctx: Any, values: Sequence[Any], call: KernelCall, choice: Choice, site: Site) -> Any:
    def types(names: Sequence[str], avals: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in zip(names, avals, strict=True)}

    def for_sending(*arrays: Array) -> list[Array]:
        sent, _ = flattened(
            call.stage.for_sending(folded(dict(zip(call.names, arrays, strict=True)), call.packings))
        )
        return [sent[name] for name in call.names]

    mesh, has_x64 = jax.sharding.get_abstract_mesh(), jax.enable_x64.value

    def local(operands: Arrays, shards: Shards) -> Arrays:
        """The compiler calls this, outside the user's contexts."""
        one_device = jax.sharding.AbstractMesh((), (), abstract_device=mesh.abstract_device)
        with jax.enable_x64(has_x64), jax.sharding.use_abstract_mesh(one_device):
            return call.on_shards(choice, operands, shards)

    avals = jax.make_jaxpr(for_sending)(*ctx.avals_in).out_avals
    operands = types(call.names, avals)
    example = call.example(avals)
    labels = call.stage.labels({name: x.shape for name, x in example.items()})
    assert labels is not None
    labels = with_packed_labels(labels, example, with_partial_blocks(example))
    partitioner = Partitioner(
        local,
        operands,
        types(call.stage.results, ctx.avals_out),
        mapped_labels(labels, call.maps, operands),
        finest_mesh(site.shards),
        site.platform,
        call.stage.spreads_rows,
    )
    values = mlir.lower_fun(for_sending)(ctx.replace(avals_out=avals), *values)
    return partitioner.lower(ctx, values, f"{call.stage!r} {mesh.abstract_device}")


def _lower_whole(ctx: Any, operands: Sequence[Any], call: KernelCall, choice: Choice, site: Site) -> Any:
    lower = mlir.lower_fun(functools.partial(call.evaluate, choice=choice, platform=site.platform))
    if not choice.kernel.needs_plain_jax:
        return lower(ctx, *operands)
    # The types have been checked by now, and what varies makes no difference to one device's program.
    avals = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in ctx.avals_in]
    with compat.default_flags():
        return lower(ctx.replace(avals_in=avals), *operands)


def _shards(context: Any) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return context.num_devices


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: KernelCall) -> tuple[Any, Any]:
    return kernel_p.bind(*primals, call=call), jvp_of_perturbed(call.evaluate, primals, tangents)[1]


def _batch(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], *, call: KernelCall) -> Any:
    if all(axis is None for axis in axes):
        return kernel_p.bind(*operands, call=call), [None] * len(call.stage.results)
    batched = batch(WithPacked(call.stage, call.packings), call.names, call.maps, axis_data, operands, axes)
    call = dataclasses.replace(call, maps=batched.maps)
    return kernel_p.bind(*batched.operands, call=call), batched.result_axes


def _drop_dead_results(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    call: KernelCall = eqn.params["call"]
    if not any(used):
        return [False] * len(call.names), None
    stage = call.stage.keeping(
        tuple(name for name, live in zip(call.stage.results, used, strict=True) if live)
    )
    if stage == call.stage:
        return [True] * len(call.names), eqn
    # A map takes its size from its operands, so they all stay.
    read = [bool(call.maps) or stage.reads(owner(name)) for name in call.names]
    names = tuple(name for name, live in zip(call.names, read, strict=True) if live)
    packings = tuple(each for each in call.packings if each[0] in names)
    return read, eqn.replace(
        invars=[var for var, live in zip(eqn.invars, read, strict=True) if live],
        outvars=[
            var for var, name in zip(eqn.outvars, call.stage.results, strict=True) if name in stage.results
        ],
        params={"call": dataclasses.replace(call, stage=stage, names=names, packings=packings)},
    )


def as_product(eqn: JaxprEqn) -> compat.StandIn | None:
    call: KernelCall = eqn.params["call"]
    avals = dict(zip(call.names, (var.aval for var in eqn.invars), strict=True))
    whole = {
        name: jax.core.ShapedArray(x.shape, x.dtype)
        for name, x in folded(avals, call.packings).items()
        if is_packed(x)
    }
    product = call.stage.as_product(avals | whole)
    if product is None:
        return None
    factors, dimension_numbers = product
    params = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
    return lax.dot_general_p, factors, params | {"dimension_numbers": dimension_numbers}


mlir.register_lowering(kernel_p, functools.partial(_lower, None))
for _platform in dict.fromkeys(backend.platform for backend in BACKENDS):
    mlir.register_lowering(kernel_p, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[kernel_p] = _jvp
batching.fancy_primitive_batchers[kernel_p] = _batch
compat.register_dead_code_rule(kernel_p, _drop_dead_results)
compat.show_to_checkpoint_policies(kernel_p, as_product)
