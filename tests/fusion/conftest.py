import dataclasses

import pytest

from jaxops.fusion import patterns
from jaxops.ops.tiled import blocks


@pytest.fixture
def small_tiles(monkeypatch):
    """A product of any size may start a region, which then runs in about eight blocks."""
    monkeypatch.setattr(patterns, "TILING", dataclasses.replace(patterns.TILING, least_elements=1))
    monkeypatch.setattr(blocks, "_OF_A_CPU", blocks._OF_A_CPU._replace(rows=0))
