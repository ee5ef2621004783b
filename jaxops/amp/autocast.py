"""`autocast`: mixed precision for a function that knows nothing of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np

from jaxops.amp.eight_bits import with_last_matmuls_marked
from jaxops.amp.frozen.interpreter import has_packed, run_on_packed
from jaxops.amp.interpreter import interpret
from jaxops.amp.nnx_state import Caller, run_keeping_state
from jaxops.amp.plan import ARGUMENT, planned
from jaxops.amp.regions import INNER_AUTOCAST_SCOPE, checked_patterns, with_named_regions
from jaxops.amp.rules import Rules, checked_rules
from jaxops.amp.verdicts import warning_for
from jaxops.base import compat, validate
from jaxops.base.contexts import Context
from jaxops.base.dtypes import BFLOAT16, FLOAT16
from jaxops.base.settings import FULL_PRECISION_SCOPE, current_settings
from jaxops.base.sources import warn_user
from jaxops.ir.tracing import trace
from jaxops.policy import compute_dtype, is_policy
from jaxops.recipe import Recipe, checked_recipe, warn_if_no_faster

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FIRST_CUDA_CAPABILITY = {FLOAT16: (5, 3), BFLOAT16: (8, 0)}
_LEFT_OUT: Any = object()


def full_precision() -> Context:
    """Autocast leaves this region in the dtypes that it is written in. It also works as a decorator.

    Example:
        >>> import jax.numpy as jnp, jaxops
        >>> def product(x):
        ...     with jaxops.full_precision():
        ...         return x @ x
        >>> jaxops.autocast(product, "c=bf16")(jnp.array([1.0, 16]))
        Array(257., dtype=float32)
    """
    return Context(jax.named_scope, (FULL_PRECISION_SCOPE,))


def _runs(device: Any, dtype: np.dtype) -> bool:
    if device.platform == "tpu":
        return dtype != FLOAT16
    major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return not dot or (int(major), int(minor)) >= _FIRST_CUDA_CAPABILITY[dtype]


def _default_device() -> Any:
    default = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    return jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default


@overload
def autocast(fn: Callable[Arguments, Result], policy: Any, **options: Any) -> Callable[Arguments, Result]: ...


@overload
def autocast(
    policy: Any, **options: Any
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...


def autocast(  # type: ignore[misc]
    fn: Any = _LEFT_OUT,
    policy: Any = _LEFT_OUT,
    *,
    level: str = "O1",
    promote: bool = True,
    low: Iterable[str] = (),
    full: Iterable[str] = (),
    fuse: bool = False,
    full_scopes: Iterable[str] = (),
    quantize: str | Recipe | None = None,
    half_scopes: Iterable[str] = (),
) -> Any:
    """Returns `fn` with its matmuls and convolutions, forward and backward, in the policy's compute dtype.

    Outputs keep `fn`'s own dtypes. Gradients of float32 inputs are accumulated and returned in float32. Given
    only a policy, as in `@autocast("c=bf16")`, it is a decorator.

    These hold at every level:

    - Casts in `fn` are obeyed, and so is an `out_dtype` or a `precision` that you give one of jaxops' ops.
    - A scalar outside the half dtype's normal range, such as 1e-8 for float16, sends its op to float32.
    - Sums are accumulated in float32, unless they are listed in `low`.
    - Loops and conditionals keep their dtypes at their boundary, so a carry is stable.
    - Integers, keys, random samplers, solvers, callbacks, float64, complex numbers, 8-bit floats and unknown
      primitives are left alone.
    - On a device without the dtype (float16 on a TPU, bfloat16 before Ampere), it warns and runs `fn` as is.
    - On JAX 0.10, a function that was decorated under `jax_remat3` or `jax_custom_vjp3` keeps its dtypes,
      with a warning.

    At O1, a chain of steps between matmuls ends at a loop, a conditional, a collective, an effect,
    `checkpoint_name` or a derivative rule of your own. Where the backward needs only a comparison, as in
    `relu(x + residual)`, it saves the outcome in place of the inputs, or in bfloat16 reads it from the next
    matmul's operand.

    With `promote=False`, or anything but matmuls in `low`, O1 has no chains and recomputes nothing. Each op
    then takes its widest input's dtype. But exp, log, powers, squares, reciprocals, rsqrt, sums, cumulative
    ops, maxima, look-ups and scatters are float32.

    Requests for precision are seen through transposes, reshapes, `jit`, `jax.checkpoint` and `custom_jvp`,
    and those of an index, a phase or a router through elementwise steps too. These ask for nothing:
    `precision="high"`, a stored weight that is widened to meet a float32 activation, and the levels of a
    quantised activation. It warns if requests keep every matmul out of 16 bits, or if widened activations
    keep a tenth of the work out. The largest such matmul isn't counted, since it may be a float32 head.

    A fused op's result is float32, unless only matmuls read it. Then it has the compute dtype, which they
    would round it to anyway. Where there are no chains, it has the dtype that its last step would give. But a
    fused bias and activation give the compute dtype, except at OD, and `squared_relu` in float16 at O1 gives
    float32. A float32 policy changes no dtype and no `precision`.

    A fused pattern can't cross the boundary of a loop, a conditional or `shard_map`. It crosses that of a
    `jax.checkpoint` only where the checkpoint's last matmul makes the input of a softmax outside. It can
    cross a `jit`, unless that names shardings, layouts or compiler options, or returns a constant or one
    array twice. To keep matching quick, it also can't cross one of more than 64 steps that has several
    callers or lies more than 8 calls deep, except as it would a checkpoint. A mask or a constant of up to 64
    steps is seen from inside a `scan`, a `jit` or a checkpoint that takes it. If a checkpoint's policy saves
    a matmul, that is fused without its bias and activation, which would take more memory.

    Args:
        fn: A JAX function, traced as by `jax.jit`. Arguments and results that aren't arrays stay static.
            What it does to Flax NNX modules among its arguments, such as updating statistics, is kept.
            It sees each `QuantizedArray` among them as an ordinary array.
        policy: A `Policy`, a `jmp.Policy`, a dtype, or a string such as "c=bf16", which means "compute in
            bfloat16". Only the compute dtype matters.
        level: "O1" rounds only the operands and results of matmuls, and recomputes the float32 steps
            between them in the backward. "OD" saves those steps instead. "O2" treats float32 inputs as half
            too, and keeps only look-ups and scatters in float32.
        promote: If False, elementwise steps follow their inputs, and go down to half on mixed ones. At O2
            so does every op that isn't listed as float32.
        low: More ops to run in the compute dtype. They go by the names that `explain` shows, or by "matmul",
            "conv", "sum", "embedding", "subtract", "multiply", "divide" or "sigmoid". JAX traces a softmax or
            a norm as several ops, so those have no name. `low=["matmul"]` overrides every request for
            precision but a region's and a dot algorithm's.
        full: More ops to run in float32. Fusion leaves these alone, so `full=["rms_norm", "layer_norm"]`
            keeps every norm out of it. `full=["tiled"]` only turns tiling off.
        fuse: Whether to replace attention, the cross-entropy loss, norms, dense layers, experts, gated
            activations, gated MLPs, convolutions and max pools with jaxops' ops, even under a float32 policy.
            Other large results of matmuls are tiled: made and used a block of rows at a time. `explain` lists
            what was fused, and why the rest wasn't.
        full_scopes: Regions to leave in float32. Each is a regular expression, searched for in an op's name
            stack (`jax.named_scope`, Flax module names) and in its "file.py:line". One that matches nothing
            raises.
        quantize: "int8", "fp8" or a `Recipe`, to run the three matmuls of large dense layers in 8 bits, with
            or without `fuse`. The policy still gives the dtype between them. `explain` says why each other
            matmul was left.
        half_scopes: Regions whose matmuls stay out of 8 bits, named as in `full_scopes`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> loss = jaxops.autocast(lambda w, x: (x @ w).sum(), "c=bf16")
        >>> w, x = jnp.ones((2, 1)), jnp.array([[256.0, 0], [1.001, 0]])
        >>> jax.grad(loss)(w, x)[0]  # x was rounded to bfloat16. The gradient was not.
        Array([257.], dtype=float32)
    """
    if policy is _LEFT_OUT and is_policy(fn):
        fn, policy = _LEFT_OUT, fn
    if policy is _LEFT_OUT:
        received = "no arguments" if fn is _LEFT_OUT else f"only {fn!r}"
        raise TypeError(
            f'autocast needs a policy, as in autocast(fn, "c=bf16") or @autocast("c=bf16"); got {received}'
        )
    if fn is not _LEFT_OUT:  # First, in case the two arguments were swapped.
        _check_function(fn)
    dtype, fuse = compute_dtype(policy), validate.flag("fuse", fuse)
    recipe = checked_recipe(quantize)
    unfused = dataclasses.replace(checked_rules(dtype, level, promote, low, full), recipe=recipe)
    given = {"full_scopes": full_scopes, "half_scopes": half_scopes}
    patterns = {name: found for name, each in given.items() if (found := checked_patterns(each, name))}

    def decorate(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        _check_function(fn)

        # A callable module's attributes stay where they are, or its parameters would be copied here.
        @functools.wraps(fn, updated=())
        def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            rules = dataclasses.replace(
                unfused,
                fuses=fuse,
                settings=current_settings(None),
                is_in_loop=compat.is_inside_scan(),
                has_packed=has_packed(fn, args, kwargs),
            )
            run: Caller = functools.partial(_run, rules, patterns)
            is_changed = bool(rules.rounds_products or fuse or patterns)
            if rules.casts and not _runs(device := _default_device(), dtype):
                warn_user(f"{device.device_kind} can't compute in {dtype}, so autocast falls back to float32")
                run, is_changed = _call, False
            else:
                warn_if_no_faster(recipe)
            if rules.has_packed:
                run, is_changed = functools.partial(run_on_packed, run), True
            # A policy that casts nothing asks an outer autocast not to either.
            with contextlib.nullcontext() if rules.casts else jax.named_scope(INNER_AUTOCAST_SCOPE):
                return run_keeping_state(run, fn, args, kwargs) if is_changed else fn(*args, **kwargs)

        return wrapped

    return decorate if fn is _LEFT_OUT else decorate(fn)


def _check_function(fn: Any) -> None:
    if not callable(fn) or is_policy(fn):
        raise TypeError(f"fn must be a function; got {fn!r}")


def _call(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return fn(*args, **kwargs)


def _run(rules: Rules, patterns: Any, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with compat.inspectable_calls():
        traced = trace(fn, args, kwargs)
        jaxpr = traced.jaxpr
        for argument, each in patterns.items():
            jaxpr = with_named_regions(jaxpr, each, argument)
        if rules.recipe:
            jaxpr = with_last_matmuls_marked(jaxpr)
        if rules.rounds_products:
            jaxpr = planned(rules, jaxpr, [ARGUMENT] * len(traced.inputs))
        if rules.casts and (warning := warning_for(rules, jaxpr)):
            warn_user(warning)
        results = interpret(rules, jaxpr, [rules.argument(array) for array in traced.inputs])
    return traced.rebuild(
        [result.like(aval) for result, aval in zip(results, traced.jaxpr.out_avals, strict=True)]
    )
