"""Turns a case into functions that run it forward and backward."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops.ops.specs.spec import with_gradients
from jaxops.tuning.case import Case
from jaxops.tuning.passes import passes_of
from jaxops.tuning.timing import in_order

Contender = Callable[[], Sequence[Any]]

_HOPELESS_GFLOPS = 10


@dataclasses.dataclass(frozen=True)
class Entrant:
    case: Case
    inputs: Sequence[jax.Array]  # The operands, then the cotangents.
    start: Contender  # It may return before the device is done.
    wait: Callable[[Any], Any]
    ran: str = ""
    temporary_bytes: int | None = None

    def run(self, calls: int = 1) -> Sequence[Any]:
        """Waiting once for several calls lets their dispatch overlap with an accelerator's work."""
        for _ in range(calls - 1):
            self.start()
        results = self.start()
        self.wait(results)
        return results


def jax_entrant(
    case: Case, fn: Callable[..., jax.Array], inputs: Sequence[jax.Array], ran: str = ""
) -> Entrant:
    count = len(case.sample.operands)
    arguments, cotangents = (list(inputs[:count]), case.keywords()), list(inputs[count:])
    passes = passes_of(fn, arguments)
    forward, backward = jax.jit(passes.forward), jax.jit(passes.backward)
    kept = jax.eval_shape(forward, arguments)[1]

    def start() -> list[jax.Array]:
        results, kept = in_order(forward(arguments))
        return [*results, *backward(arguments, kept, cotangents)]

    programs = forward.lower(arguments), backward.lower(arguments, kept, cotangents)
    memories = filter(None, [program.compile().memory_analysis() for program in programs])
    temporary = max((memory.temp_size_in_bytes for memory in memories), default=0)
    kept_bytes = sum(each.size * each.dtype.itemsize for each in kept)
    return Entrant(case, inputs, start, jax.block_until_ready, ran, temporary + kept_bytes)


def our_function(case: Case, implementation: str | None) -> Callable[..., jax.Array]:
    return jaxops.config(implementation=implementation)(case.ours)


def kernels(
    case: Case, fn: Callable[..., jax.Array], inputs: Sequence[jax.Array]
) -> list[tuple[str, str, str]]:
    """Each stage, its implementation and why. Raises ValueError if a named one can't run."""
    report = jaxops.explain(with_gradients)(fn, len(case.sample.operands), inputs, **case.keywords())
    return [(row.op, row.implementation, row.why) for row in report.kernels]


def torch_module() -> Any:
    """PyTorch is optional, and slow to import."""
    import torch

    return torch


def torch_device() -> str | None:
    """The device that JAX is using, if PyTorch can use it too."""
    if jax.default_backend() == "gpu" and torch_module().cuda.is_available():
        return "cuda"
    return "cpu" if jax.default_backend() == "cpu" else None


def torch_entrant(case: Case, inputs: Sequence[jax.Array], dtype: str, compiled: bool = False) -> Entrant:
    torch, device = torch_module(), torch_device()
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
        torch.cuda.empty_cache()  # JAX can't use what it has kept from earlier cases.
    tensors = [
        torch.from_numpy(
            np.array(array).view(f"i{array.dtype.itemsize}")
        )  # NumPy's bfloat16 is foreign to it.
        .view(getattr(torch, array.dtype.name))
        .to(device, getattr(torch, dtype if array.dtype == case.dtype else array.dtype.name))
        for array in inputs
    ]
    count = len(case.sample.operands)
    leaves = [leaf.requires_grad_() for leaf in tensors[:count]]

    def eager(*operands: Any) -> Any:
        return case.benchmark.torch(torch, *operands)

    fn = eager
    if compiled:
        torch.compiler.reset()  # After a few shapes of one function, it would go back to eager.
        fn = torch.compile(eager, dynamic=False, fullgraph=True)

    def start() -> list[Any]:
        out = fn(*leaves)
        results = out if isinstance(out, tuple) else (out,)
        return [*results, *torch.autograd.grad(results, leaves, tensors[count:])]

    return Entrant(case, inputs, start, lambda _: torch.cuda.synchronize() if device == "cuda" else None)


@functools.cache
def torch_can_multiply(dtype: str) -> bool:
    """Without 16-bit hardware, PyTorch's 16-bit products are so slow that one step would take minutes."""
    if dtype == "float32" or torch_device() != "cpu":
        return True
    torch, size, times = torch_module(), 256, []
    a = torch.ones(size, size, dtype=getattr(torch, dtype))
    for _ in range(3):
        start = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times) > _HOPELESS_GFLOPS * 1e9
