import dataclasses

import jax
import pytest

from jaxops.fusion import patterns
from jaxops.ops.tiled import blocks
from jaxops.ops.tiled.stages import TiledStage


@pytest.fixture
def small_tiles(monkeypatch):
    """A product of any size may start a region, which then runs in about eight blocks."""
    monkeypatch.setattr(patterns, "TILING", dataclasses.replace(patterns.TILING, least_elements=1))
    monkeypatch.setattr(blocks, "_OF_A_CPU", blocks._OF_A_CPU._replace(rows=0))


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Blocks run in the form that a GPU or TPU gets."""
    monkeypatch.setattr(TiledStage, "xla", TiledStage.xla_on_accelerator)
    monkeypatch.setattr(blocks, "_OF_AN_ACCELERATOR", blocks._OF_AN_ACCELERATOR._replace(rows=0))
    jax.clear_caches()
    yield
    jax.clear_caches()
