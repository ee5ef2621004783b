"""A gradient's program with its calls laid open. Values are numbered, so equal parts compare equal."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops.base.dtypes import BFLOAT16, FLOAT16, FLOAT32


def is_half(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in (FLOAT16, BFLOAT16)


def widened(dtype: Any) -> Any:
    return FLOAT32 if is_half(dtype) else dtype


class Constant(NamedTuple):
    """A literal."""

    data: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Atom = int | Constant


class Bind(NamedTuple):
    """One primitive, on operands that are first cast to `dtypes`."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    context: Any
    dtypes: tuple[Any, ...]
    widens: bool  # Whether 16-bit results become float32.


class Watch(NamedTuple):
    """Measures a float32 value and, if its switch is on, rounds it to `dtype`. With None it only looks."""

    dtype: np.dtype | None


class Scan(NamedTuple):
    """Its inputs are the carry and then the scanned arrays."""

    length: int
    reverse: bool
    carried: int
    is_users: bool  # A kernel's own loops have no steps that the user knows.


class While(NamedTuple):
    """Its blocks are the condition and the body."""

    is_users: bool


class Cond(NamedTuple):
    """Its blocks are the branches, and its only input is their index."""


class ShardMap(NamedTuple):
    mesh: Any
    in_specs: tuple[Any, ...]
    out_specs: tuple[Any, ...]
    axes: frozenset[Any]
    check_vma: bool


class Block(NamedTuple):
    """It can also read whatever is known around it."""

    inputs: tuple[int, ...]
    steps: tuple["Step", ...]
    outputs: tuple[Atom, ...]


class Step(NamedTuple):
    op: Bind | Watch | Scan | While | Cond | ShardMap
    inputs: tuple[Atom, ...]
    outputs: tuple[int, ...]
    blocks: tuple[Block, ...] = ()


def nested(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from nested(block.steps)


def count_watches(steps: Sequence[Step]) -> int:
    return sum(isinstance(step.op, Watch) for step in nested(steps))


def reads(steps: Sequence[Step]) -> list[int]:
    """What they need from outside, in the order of first use."""
    read: dict[Atom, None] = {}
    made: set[int] = set()
    for step in nested(steps):
        read |= dict.fromkeys(step.inputs)
        made.update(step.outputs)
        for block in step.blocks:
            read |= dict.fromkeys(block.outputs)
            made.update(block.inputs)
    return [atom for atom in read if isinstance(atom, int) and atom not in made]


def renumbered(block: Block, numbers: dict[int, int]) -> Block:
    """In the order of appearance."""

    def atoms(each: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            numbers.setdefault(atom, len(numbers)) if isinstance(atom, int) else atom for atom in each
        )

    inputs = atoms(block.inputs)
    steps = tuple(
        Step(
            step.op,
            atoms(step.inputs),
            atoms(step.outputs),
            tuple(renumbered(b, numbers) for b in step.blocks),
        )
        for step in block.steps
    )
    return Block(inputs, steps, atoms(block.outputs))
