"""Times single convolutions, forward and backward, beside plain JAX and PyTorch with channels last."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from bench import contenders
from jaxops.ops.specs.spec import with_gradients
from jaxops.tuning.timing import interleaved

# Batch, side, input channels, output channels, kernel side, stride, groups.
SHAPES = {
    "3x3, 16 channels, 64x32x32": (64, 32, 16, 16, 3, 1, 1),
    "3x3, 64 channels, 8x56x56": (8, 56, 64, 64, 3, 1, 1),
    "3x3, 256 channels, 8x14x14": (8, 14, 256, 256, 3, 1, 1),
    "3x3, stride 2, 64 to 128, 8x56x56": (8, 56, 64, 128, 3, 2, 1),
    "1x1, 512 to 128, 8x28x28": (8, 28, 512, 128, 1, 1, 1),
    "7x7, stride 2, 3 to 64, 8x224x224": (8, 224, 3, 64, 7, 2, 1),
    "depthwise 3x3, 96 channels, 8x28x28": (8, 28, 96, 96, 3, 1, 96),
}


def _in_torch(dtype: str, stride: int, groups: int, *arrays: jax.Array) -> Callable[[], list[Any]]:
    torch = contenders.torch_module()
    x, w, dout = (
        torch.from_numpy(np.array(array, np.float32))
        .permute(*order)
        .to(getattr(torch, dtype))
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for array, order in zip(arrays, [(0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)], strict=True)
    )

    def run() -> list[Any]:
        out = torch.nn.functional.conv2d(x, w, None, stride, w.shape[-1] // 2, 1, groups)
        return [out, *torch.autograd.grad(out, (x, w), dout)]

    return run


def time_layer(name: str, shape: tuple[int, ...], seconds: float = 1) -> None:
    batch, side, inputs, outputs, taps, stride, groups = shape
    options = {
        "window_strides": (stride, stride),
        "padding": [(taps // 2, taps // 2)] * 2,
        "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
        "feature_group_count": groups,
    }
    shapes = (
        (batch, side, side, inputs),
        (taps, taps, inputs // groups, outputs),
        (batch, side // stride, side // stride, outputs),
    )
    arrays = [jnp.asarray(np.random.default_rng(0).standard_normal(each), jnp.bfloat16) for each in shapes]

    def in_jax(convolve: Callable[..., jax.Array]) -> Callable[[], Any]:
        step = jax.jit(functools.partial(with_gradients, functools.partial(convolve, **options), 2))
        return lambda: jax.block_until_ready(step(arrays))

    runs = {"jaxops": in_jax(jaxops.conv_general_dilated), "plain JAX": in_jax(lax.conv_general_dilated)}
    if importlib.util.find_spec("torch"):
        dtypes = filter(contenders.torch_can_multiply, ("bfloat16", "float32"))
        runs |= {f"PyTorch, {dtype}": _in_torch(dtype, stride, groups, *arrays) for dtype in dtypes}
    ours, *others = interleaved(runs, seconds, 5).items()
    ratios = (f"{rival} {timing.median / ours[1].median:.2f}x" for rival, timing in others)
    print(f"{name:<36} {ours[1]!s:>14}", *ratios, sep="  ", flush=True)


if __name__ == "__main__":
    for each in SHAPES.items():
        time_layer(*each)
