"""Runs a Pallas kernel in its interpreter, which detects races and accesses out of bounds."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxops.kernels import xla
from jaxops.kernels.stage import Arrays, Kernel, Stage

Interpreting = Callable[[], AbstractContextManager[None]]
_one_at_a_time = threading.Lock()  # The interpreters keep their simulated memory in global variables.


@functools.lru_cache(maxsize=256)
def _program(kernel: Kernel, stage: Stage) -> Callable[[Arrays], Arrays]:
    return jax.jit(functools.partial(kernel.run, stage))


def interpreted(kernel: Kernel, interpreting: Interpreting) -> Kernel:
    """A callback hides the interpreters' ordered effects, which `jax.checkpoint` and meshes refuse."""

    def run(stage: Stage, operands: Arrays) -> Arrays:
        def on_host(arrays: Any) -> Arrays:
            with _one_at_a_time, interpreting():
                return jax.device_get(_program(kernel, stage)(jax.device_get(arrays)))

        results = jax.eval_shape(functools.partial(xla.KERNELS[type(stage)][0].run, stage), operands)
        return jax.pure_callback(on_host, results, operands)

    return dataclasses.replace(kernel, run=run)
