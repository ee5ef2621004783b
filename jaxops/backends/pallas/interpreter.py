"""Runs a Pallas kernel in its interpreter, which detects races and accesses out of bounds.

The interpreters have ordered effects, which `jax.checkpoint` and meshes refuse, so they hide in a callback.
That callback hands over to a second process: a program started from it would wait for XLA's threads, and
they can all be in such callbacks.
"""

import dataclasses
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import jax

from jaxops.backends.stage import Arrays, Kernel, Stage

_one_at_a_time = threading.Lock()


def interpreted(backend: Any, index: int, kernel: Kernel) -> Kernel:
    """`index` is the kernel's place among the back end's for its stage."""

    def run(stage: Stage, operands: Arrays) -> Arrays:
        results = jax.eval_shape(stage.reference, operands)
        return jax.pure_callback(functools.partial(_ask, (backend, index, stage)), results, operands)

    return dataclasses.replace(kernel, run=run, is_callback=True)


@functools.cache
def _worker() -> tuple[subprocess.Popen[bytes], Connection]:
    """It ends when this process does, since the connection closes."""
    ours, theirs = multiprocessing.Pipe()
    settings = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling takes most of the time.
    }
    with theirs:
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
        return subprocess.Popen(command, env=os.environ | settings, pass_fds=[theirs.fileno()]), ours


def _ask(address: tuple[Any, int, Stage], operands: Arrays) -> Arrays:
    request = address, jax.device_get(operands)
    with _one_at_a_time:
        process, connection = _worker()
        try:
            connection.send(request)
            answer = connection.recv()
            if isinstance(answer, str):
                raise RuntimeError(f"the Pallas interpreter stopped in {address[2].name}:\n{answer}")
        except BaseException:  # An interrupted interpreter is left in no state to go on.
            _worker.cache_clear()
            process.kill()
            process.wait()
            raise
    return answer


@functools.lru_cache(maxsize=64)
def _program(backend: Any, index: int, stage: Stage) -> Callable[[Arrays], Arrays]:
    kernel = backend.kernels(stage, interpret=False)[index]
    return backend.device.interpreting()(jax.jit(functools.partial(kernel.run, stage)))


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            address, operands = connection.recv()
        except EOFError:
            return
        try:
            connection.send(jax.device_get(_program(*address)(operands)))
        except Exception:
            connection.send(traceback.format_exc())
