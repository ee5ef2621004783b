"""What the kernels need to know of the GPU that they are built for."""

import dataclasses

import jax

from jaxops.backends import devices


@dataclasses.dataclass(frozen=True)
class Card:
    # An H100's. Being fixed, it gives the same sums on every card.
    multiprocessors: int = 132
    shared_bytes: int = 227 * 2**10  # The most that a block may have.
    capability: tuple[int, ...] = (9, 0)


# An interpreter has one multiprocessor, so that small arrays still go round each block's pipeline.
INTERPRETED = Card(multiprocessors=1)
interpreted = jax.make_user_context(None)


def card() -> Card:
    if interpreted.value:
        return interpreted.value
    capability = devices.compute_capability() or Card.capability
    return Card(capability=capability, shared_bytes=99 * 2**10 if capability[0] == 12 else Card.shared_bytes)
