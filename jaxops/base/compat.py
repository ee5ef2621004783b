"""Everything that differs between the supported versions of JAX, or that JAX keeps private."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
from jax import Array, lax
from jax._src import cloud_tpu_init, custom_partitioning, sharding_impls, source_info_util
from jax._src import config as private_config
from jax._src import core as private_core
from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import partial_eval as private_partial_eval
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval

# One of JAX's primitives, with the types of its operands and its parameters.
StandIn = tuple[Primitive, Sequence[Any], dict[str, Any]]
# A mesh, one device's function, and the shardings of its results and of its operands.
Partition = tuple[Any, Callable[..., Any], list[Any], list[Any]]
NO_SHARDING = sharding_impls.UNSPECIFIED


def register_dead_code_rule(
    primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]
) -> None:
    # JAX 0.12.1 passes the live inputs between the two, which matter only to primitives that take refs.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def _moving(avals: Sequence[Any], memory_kind: str) -> JaxprEqn:
    space = private_core.mem_kind_to_space(memory_kind)
    return jax.make_jaxpr(lambda *arrays: jax.device_put(arrays, space))(*avals).eqns[0]


def _offloaded(eqn: JaxprEqn, verdict: Any) -> tuple[JaxprEqn, JaxprEqn, list[Any]]:
    """An equation that also moves the results away, one that fetches them, and what passes between them."""

    def both(*arrays: Array) -> list[Array]:
        results = eqn.primitive.bind(*arrays, **eqn.params)
        results = results if eqn.primitive.multiple_results else [results]
        return [*results, *jax.device_put(results, private_core.mem_kind_to_space(verdict.dst))]

    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(both))(*(var.aval for var in eqn.invars)).eqns
        stored: list[Any] = call.outvars[len(eqn.outvars) :]
        fetch = _moving([var.aval for var in stored], verdict.src).replace(invars=stored, outvars=eqn.outvars)
    return call.replace(invars=eqn.invars, outvars=[*eqn.outvars, *stored]), fetch, stored


def show_to_checkpoint_policies(primitive: Primitive, stand_in: Callable[[Any], StandIn | None]) -> None:
    """A policy that wouldn't save one of its equations is asked about the stand-in too."""

    def rule(policy: Any, is_unknown: Sequence[bool], is_staged: Sequence[bool], eqn: JaxprEqn) -> Any:
        count = len(eqn.outvars)
        inputs = [var for var, staged in zip(eqn.invars, is_staged, strict=True) if not staged]
        if any(is_unknown):
            return None, eqn, [True] * count, [True] * count, inputs
        verdict = policy(primitive, *(var.aval for var in eqn.invars), **eqn.params)
        if verdict in (False, jax.ad_checkpoint.Recompute) and (other := stand_in(eqn)):
            verdict = policy(other[0], *other[1], **other[2])
        if verdict in (False, jax.ad_checkpoint.Recompute):
            return eqn, eqn, [False] * count, [True] * count, inputs
        if isinstance(verdict, jax.ad_checkpoint.Offloadable):
            known, staged, stored = _offloaded(eqn, verdict)
            return known, staged, [False] * count, [True] * count, stored
        return eqn, None, [False] * count, [False] * count, []

    private_partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


@dataclasses.dataclass
class _PartitionCallback:
    """Stands for JAX's `_ShardingCallbackInfo`, and hands on the compiler's shardings as they are."""

    function: Callable[[Sequence[Any], Sequence[Any]], Partition]
    in_tree: Any
    out_tree: Any
    module_context: Any
    static_args = ()
    mesh = propagate_user_sharding = None

    def unflatten_arg_shapes(self, shapes: Any, shardings: Any) -> Any:
        return shardings

    unflatten_arg_shape = unflatten_arg_shapes

    def partition(self, _: None, operands: Sequence[Any], results: Sequence[Any]) -> Partition:
        # Under `jax.ensure_compile_time_eval`, a device's index would be asked for at once.
        with private_config.eager_constant_folding(False):
            mesh, function, of_results, of_operands = self.function(operands, results)

        def local(*arrays: Array) -> Any:
            with private_config.eager_constant_folding(False):
                return function(*arrays)

        return mesh, local, of_results, of_operands


# JAX's table holds them weakly, and a lowered program may be compiled at any later time.
_partition_callbacks: dict[str, _PartitionCallback] = {}


def partitioned_call(
    ctx: Any,
    values: Sequence[Any],
    digest: str,
    rule: Any,
    partition: Callable[[Sequence[Any], Sequence[Any]], Partition],
) -> Sequence[Any]:
    """What `custom_partitioning` lowers to, for a `partition` that takes the `HloSharding`s.

    JAX's own needs the program's devices, so it refuses an `AbstractMesh` and two meshes in one program. And
    it names its callback by an address, so a program would never be found in the compilation cache.
    """
    module = types.SimpleNamespace(
        platforms=ctx.platforms or ctx.module_context.platforms, backend=ctx.module_context.backend
    )
    trees = (jax.tree.structure([0] * len(avals)) for avals in (ctx.avals_in, ctx.avals_out))
    callback = _partition_callbacks[digest] = _PartitionCallback(partition, next(trees), next(trees), module)
    custom_partitioning._sharding_callbacks[digest.encode()] = callback
    results: list[Any] = [
        mlir.ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in ctx.avals_out
    ]
    call = custom_partitioning.hlo.CustomCallOp(
        results, list(values), "CustomSPMDPartitioning", backend_config=mlir.ir.StringAttr.get(digest)
    )
    operands = [value.type for value in values]
    call.attributes["sdy.sharding_rule"] = custom_partitioning.sdy_sharding_rule_to_mlir(
        rule, operands, results
    )
    # With jax_remove_custom_partitioning_ptr_from_cache_key, the cache doesn't see the `backend_config`.
    call.attributes["jaxops.digest"] = mlir.ir.StringAttr.get(digest)
    return call.results


def vmapped_mesh_axes() -> frozenset[Hashable]:
    """The Explicit mesh axes that an enclosing `vmap` runs over. `shard_map` refuses them."""
    return private_core.get_axis_env().explicit_mesh_axis_names


def scope_names(eqn: JaxprEqn) -> list[str]:
    """Those of `jax.named_scope`, without the transformations that a printed name stack mixes in."""
    return [
        entry.name for entry in eqn.source_info.name_stack.stack if isinstance(entry, source_info_util.Scope)
    ]


def _is_under(eqn: JaxprEqn, transform: str) -> bool:
    """No scope's name can look like a transformation."""
    stack = eqn.source_info.name_stack.stack
    return any(isinstance(entry, source_info_util.Transform) and entry.name == transform for entry in stack)


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether JAX made the equation for a backward pass."""
    return _is_under(eqn, "transpose")


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether JAX made the equation for either pass of a derivative."""
    return _is_under(eqn, "jvp")


def scan_carry(eqn: JaxprEqn) -> range:
    """Which of a scan's operands are its carry."""
    params = eqn.params
    consts, carry = (
        map(len, params["ft_in"].unpack()[:2])
        if "ft_in" in params
        else (params["num_consts"], params["num_carry"])
    )
    return range(consts, consts + carry)


def with_more_scan_consts(eqn: JaxprEqn, count: int) -> dict[str, Any]:
    """The change to a scan's parameters for so many more constants."""
    if "ft_in" not in eqn.params:
        return {"num_consts": eqn.params["num_consts"] + count}
    from jax._src import flattree

    consts, *others = eqn.params["ft_in"].unpack()
    return {"ft_in": flattree.pack((flattree.nones(count + len(consts)), *others))}


def is_inside_scan() -> bool:
    """Whether what runs now is being traced for a loop's body, and isn't differentiated within that body."""
    trace = private_core.trace_ctx.trace
    while trace is not None and not isinstance(trace, private_ad.JVPTrace | private_ad.LinearizeTrace):
        if hasattr(trace, "frame") and trace.frame.debug_info.traced_for in ("scan", "fori_loop"):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def arguments_that_grad_checks() -> tuple[Any, ...] | None:
    """For a pytree's `tree_flatten`: those being differentiated, if `jax.grad` is listing their leaves."""
    frame: Any = inspect.currentframe()
    for name in ("tree_flatten", "tree_leaves", "value_and_grad_f"):
        frame = frame.f_back
        if frame is None or frame.f_code.co_name != name:
            return None
    return frame.f_locals.get("dyn_args")


def hides_a_function(eqn: JaxprEqn) -> bool:
    """Whether it is a checkpoint or a custom rule in hijax form, and not an op such as `searchsorted`."""
    return eqn.primitive.name == "call_hi_primitive" and type(eqn.params["_prim"]).__name__.endswith("Traced")


def _can_fail_on_cpu(operand: Array) -> bool:
    """Before 0.12.1, XLA's CPU back end fails at run time on a bfloat16 product with a float32 result if both
    operands end up transposed, as they do when it folds a neighbouring transpose into the product.
    """
    return operand.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12, 1)


def contract(a: Array, b: Array, axes: tuple[Sequence[int], Sequence[int]], **options: Any) -> Array:
    """`lax.dot_general` without batch axes."""

    def dot(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, (axes, ((), ())), **options)

    def isolated(a: Array, b: Array) -> Array:
        if a.ndim - 1 not in axes[0] and 0 not in axes[1]:
            return dot(a.astype(jnp.float32), b.astype(jnp.float32))
        return lax.optimization_barrier(dot(*lax.optimization_barrier((a, b))))

    if not _can_fail_on_cpu(a):
        return dot(a, b)
    return lax.platform_dependent(a, b, cpu=isolated, default=dot)


def cpu_dot_to_float32(a: Array, b: Array, dimension_numbers: Any, out_sharding: Any) -> Array:
    """Any `lax.dot_general`, where no transformation follows: its operands can be put in plain order."""
    options: dict[str, Any] = {"preferred_element_type": jnp.float32, "out_sharding": out_sharding}
    if not _can_fail_on_cpu(a):
        return lax.dot_general(a, b, dimension_numbers, lax.Precision.DEFAULT, **options)
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    a, b = lax.optimization_barrier(
        (a.transpose([*a_batch, *a_free, *a_summed]), b.transpose([*b_batch, *b_summed, *b_free]))
    )
    batch, depth = range(len(a_batch)), len(a_summed)
    summed = range(a.ndim - depth, a.ndim), range(len(batch), len(batch) + depth)
    return lax.optimization_barrier(
        lax.dot_general(a, b, (summed, (batch, batch)), lax.Precision.DEFAULT, **options)
    )


@contextlib.contextmanager
def inspectable_calls() -> Iterator[None]:
    """With these experimental flags on, JAX traces such calls to one primitive with no jaxpr to read."""
    with contextlib.ExitStack() as stack:
        for name in ("remat3", "scan3", "custom_jvp3", "custom_vjp3"):
            if (flag := getattr(private_config, name, None)) is not None and flag.value:
                stack.enter_context(flag(False))
        yield


@contextlib.contextmanager
def default_flags() -> Iterator[None]:
    """Those that change what a library traces to, and `shard_map`'s check of what varies."""
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        private_config._check_vma(False),
    ):
        yield


def cudnn_version() -> int | None:
    """Such as 91002, or None if it can't be loaded."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    try:
        return cudnn.check_cudnn_version()
    except (RuntimeError, SystemError):  # The second comes from a CUDA plugin that can't find the library.
        return None


def cudnn_finds_hopper() -> bool:
    """JAX's attention asks the GPUs that are attached, whatever a program is compiled for."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return cudnn.check_compute_capability("9.0")


def cudnn_has_score_mod() -> bool:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    return "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters


def cudnn_attention(
    *arrays: Any, is_causal: bool, lengths: Sequence[Array] = (), **options: Any
) -> tuple[Array, Array]:
    """What `jax.nn.dot_product_attention` calls. That would round the logsumexp, and has no `score_mod`.

    It takes the query, key, value and any bias. It gives the output, and [batch, heads, queries] in float32.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    kind = "_".join(["PADDING"] * bool(lengths) + ["CAUSAL"] * is_causal) or "NO_MASK"
    options |= dict(zip(("q_seqlen", "kv_seqlen"), lengths, strict=False))
    return cudnn.dot_product_attention(
        *arrays, mask_type=cudnn.MaskType[kind], return_residual=True, **options
    )


def is_partitioned_cudnn_call(eqn: JaxprEqn) -> bool:
    """Such a primitive needs the program's devices to lower."""
    return eqn.primitive.name in ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")


def bare_cudnn_call(eqn: JaxprEqn, inputs: Sequence[Any], is_used: Sequence[bool]) -> Sequence[Any]:
    """Without the partitioning, or a gradient of the bias that nothing reads. That one is costly."""
    if list(is_used[3:]) == [False]:
        return [*eqn.primitive.impl(*inputs, **eqn.params | {"variadic_args": (True, False)}), None]
    return eqn.primitive.impl(*inputs, **eqn.params)


def usable_under_jit(splash_kernel: Any) -> Any:
    """With a mask that is an array, splash attention makes a flag into a tracer, and then branches on it."""
    splash_kernel.fwd_mask_info = splash_kernel.fwd_mask_info._replace(is_dynamic_mask=None)
    return splash_kernel


def why_no_mosaic_gpu() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
    return None


def store_in_any_layout(ref: Any, value: Array) -> None:
    """In a Mosaic GPU kernel. From 0.12, an assignment refuses a layout that might have bank conflicts."""
    from jax.experimental.pallas import mosaic_gpu

    if store := getattr(mosaic_gpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


@contextlib.contextmanager
def lowering_for_installed_libtpu() -> Iterator[None]:
    """For compiling with no TPU attached. JAX then assumes a libtpu newer than the one that it requires."""
    before, cloud_tpu_init.running_in_cloud_tpu_vm = cloud_tpu_init.running_in_cloud_tpu_vm, True
    try:
        yield
    finally:
        cloud_tpu_init.running_in_cloud_tpu_vm = before


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """What is traced inside gets the lines that trace it. JAX gives a custom rule its call's line instead."""
    state = source_info_util._source_info_context
    before, state.context = state.context, source_info_util.SourceInfo(None, state.context.name_stack)
    try:
        yield
    finally:
        state.context = before
