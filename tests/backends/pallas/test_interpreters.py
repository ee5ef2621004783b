"""The interpreters, as we set them up, do catch the faults that we rely on them for."""

import jax
import jax.numpy as jnp
import pytest

from jaxops.ops.gated.pallas import KERNELS
from jaxops.ops.gated.stages import GatedForward
from tests.constants import BF16

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="before 0.12.1 a race is only printed"),
]


def interpret_swiglu(package):
    stage = GatedForward(result_dtypes=(("out", BF16),), activation="silu")
    kernel = KERNELS[GatedForward][0].on(package.DEVICE)
    x = jnp.ones((128, 128), BF16)
    with package.DEVICE.interpreting():
        jax.block_until_ready(jax.jit(lambda x: kernel.run(stage, {"gate": x, "up": x}))(x))


def test_a_missing_fence_on_the_gpu(monkeypatch):
    from jaxops.backends import pallas_gpu

    monkeypatch.setattr(pallas_gpu.sweep.plgpu, "commit_smem", lambda: None)
    with pytest.raises(Exception, match=r"(?i)race"):
        interpret_swiglu(pallas_gpu)


def test_a_read_out_of_bounds_on_the_tpu(monkeypatch):
    from jaxops.backends import pallas_tpu

    window = pallas_tpu.strips.pl.ds
    monkeypatch.setattr(pallas_tpu.strips.Strip, "rows", property(lambda strip: window(strip.row + 32, 32)))
    with pytest.raises(Exception, match=r"(?i)out-of-bounds"):
        interpret_swiglu(pallas_tpu)
