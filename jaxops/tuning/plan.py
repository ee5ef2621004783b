"""Which ops are timed, and at which sizes."""

import jax

from jaxops.backends.stage import Shape
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.spec import Spec

# By rank. They go from tiny to past the caches, with each kind of shape that a built-in rule doubts.
_CPU_SHAPES: dict[int, list[Shape]] = {
    2: [(16, 64), (64, 128), (300, 333), (50000, 3), (8192, 24), (4, 65537), (2048, 1536)],
    3: [
        (8, 8, 64),
        (64, 96, 128),
        (3, 2048, 2048),
        (24, 1024, 1024),
        (8192, 16, 64),
        (4096, 384, 6),
        (4096, 384, 12),
        (1024, 512, 1024),
    ],
    4: [(1, 16, 2, 16), (64, 8, 4, 32), (48, 32, 4, 16), (8, 96, 8, 64), (1, 768, 2, 128)],
}
_ACCELERATOR_SHAPES: dict[int, list[Shape]] = {
    2: [(512, 512), (2048, 1024), (8192, 1536), (8192, 1001), (16384, 8192)],
    3: [(512, 512, 512), (2048, 768, 3072), (16384, 768, 3072), (4096, 768, 3001), (8192, 4096, 8192)],
    4: [(32, 128, 8, 64), (8, 2048, 9, 64), (2, 4096, 16, 128)],
}


def shapes(rank: int) -> list[Shape]:
    return (_CPU_SHAPES if jax.default_backend() == "cpu" else _ACCELERATOR_SHAPES)[rank]


def tuned_specs() -> dict[str, Spec]:
    return {name: spec for name, spec in SPECS.items() if any(each.is_tuned for each in spec.timed.values())}
