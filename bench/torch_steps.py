"""A model's step in PyTorch: eager or compiled, in float32 or under its autocast."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import torch

from bench.contenders import Contender, torch_can_multiply, torch_device

if TYPE_CHECKING:
    from bench.models import Model


def _tensor(array: jax.Array) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(array)).to(torch_device())
    return tensor if tensor.is_floating_point() else tensor.long()


def _step(model: "Model", loss: Callable[..., torch.Tensor], dtype: str) -> Contender:
    params, batch = jax.tree.map(_tensor, (model.params, model.batch))
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(params)]
    optimizer = torch.optim.AdamW(leaves, model.learning_rate or 0, weight_decay=1e-4, fused=True)

    def run() -> tuple[Any, Any]:
        optimizer.zero_grad()
        with torch.autocast(leaves[0].device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            value = loss(params, batch)
        value.backward()
        if model.learning_rate:
            optimizer.step()
        compared = [optimizer.state[leaf]["exp_avg"] if model.learning_rate else leaf.grad for leaf in leaves]
        return value.item(), compared  # Reading the loss waits for all that was queued.

    return run


def steps(model: "Model", modes: Sequence[str]) -> Iterator[tuple[str, Contender]]:
    """Each returns the loss, and the leaves of the tree that `steps` compares."""
    assert model.torch_loss
    dtypes = ["float32"] * (torch_device() == "cpu") + ["bfloat16"] * torch_can_multiply("bfloat16")
    for mode in modes:
        compile_ = functools.partial(torch.compile, dynamic=False) if "compile" in mode else lambda fn: fn
        for dtype in dtypes:
            name = f"{mode}, {'autocast' if dtype == 'bfloat16' else 'in float32'}"
            yield name, _step(model, model.torch_loss(compile_), dtype)
