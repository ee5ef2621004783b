"""Compiles for H100s that aren't there. It needs: pip install "jax[cuda13-local]" nvidia-cuda-nvcc"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

# With no card to tune on, XLA's own matmul kernels would be guesses, so they all go to cuBLAS.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_mock_custom_calls": True}
ATTENTION_CALL = "opaque_attention"


@functools.cache
def devices(count: int) -> list[Any]:
    description = Path(__file__).with_name("card.txtpb").read_text()
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def with_cudnn() -> Iterator[None]:
    """JAX's checks find cuDNN 9.19 on Hopper. Its calls get another name, or XLA would load the library."""
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: float(least) <= 9,
        get_custom_call_name=lambda has_bias, has_dropout, is_backward: (
            f"{ATTENTION_CALL}_{'backward' if is_backward else 'forward'}"
        ),
    ):
        yield
