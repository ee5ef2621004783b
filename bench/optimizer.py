"""Times an AdamW step that can be skipped against the same step with no check and no way to skip."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from bench.contenders import Contender
from jaxops.tuning.timing import interleaved

Step = Callable[[Any, Any, Any], tuple[Any, Any]]

ARRAYS, SIDE = 12, 1500
PLAIN = "never skipping"
_ADAMW = optax.adamw(1e-3)
_OURS = jaxops.optim.mixed_precision(_ADAMW, loss_scale=jaxops.DynamicLossScale(1, max_loss_scale=1))
_ROW = "{:<27} {:<18} {:>12} {:>7} {:>17}"


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def _plain_init(params: Any) -> Any:
    return None if params[0].dtype == jnp.float32 else _widened(params), _ADAMW.init(_widened(params))


def _plain_step(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
    master, moments = state
    weights = master or params
    updates, moments = _ADAMW.update(_widened(gradients), moments, weights)
    weights = optax.apply_updates(weights, updates)
    return optax.tree.cast_like(weights, params), (master and weights, moments)


def _one_call(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
    return jaxops.optim.apply_gradients(_OURS, gradients, state, params)


def _two_calls(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
    updates, state = _OURS.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


FORMS: dict[str, tuple[Callable[[Any], Any], Step]] = {
    PLAIN: (_plain_init, _plain_step),
    "apply_gradients": (_OURS.init, _one_call),
    "update, then apply": (_OURS.init, _two_calls),
}


def compiled(form: str, dtype: str, side: int = SIDE) -> tuple[Contender, float]:
    """A function that takes a donated step, and its temporary memory, counted in float32 parameters."""
    init, step = FORMS[form]
    values = np.random.default_rng(0).standard_normal((2, ARRAYS, side, side), np.float32)
    params, gradients = ([jnp.array(x, dtype) for x in part] for part in values)
    carry = params, init(params)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, gradients).compile()

    def run() -> Any:
        nonlocal carry
        carry = jax.block_until_ready(program(*carry, gradients))
        return carry[0]

    memory: Any = program.memory_analysis()
    return run, memory.temp_size_in_bytes / values[0, 0].nbytes


def _measure(dtype: str, seconds: float) -> dict[str, Any]:
    steps, memory = {}, {}
    for form in FORMS:
        steps[form], memory[form] = compiled(form, dtype)
    wanted, *others = (np.array(step()[-1], np.float32) for step in steps.values())
    if not all(np.allclose(got, wanted, rtol=float(jnp.finfo(dtype).eps), atol=1e-6) for got in others):
        raise SystemExit(f"the optimizer's forms disagree in {dtype}")

    times = interleaved(steps, seconds)
    for form, time in times.items():
        ratio = f"{time.median / times[PLAIN].median:.2f}x"
        print(_ROW.format(f"{ARRAYS} x {SIDE}x{SIDE} {dtype}", form, str(time), ratio, f"{memory[form]:.1f}"))
    return {form: dataclasses.asdict(times[form]) | {"temporary_arrays": memory[form]} for form in FORMS}


def report(dtypes: list[str], seconds: float) -> dict[str, Any]:
    print(_ROW.format("AdamW on", "form", "step", "time", "temporary arrays"))
    return {dtype: _measure(dtype, seconds) for dtype in dtypes}
