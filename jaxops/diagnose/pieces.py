"""Compiles a long program in pieces, so that a layer is compiled once however often it is repeated."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.amp import lists
from jaxops.amp.product import product_p
from jaxops.diagnose.execute import Known, StepRunner
from jaxops.diagnose.lanes import Lanes
from jaxops.diagnose.records import Records
from jaxops.diagnose.steps import Bind, Block, Constant, Step, Watch, count_watches, reads, renumbered
from jaxops.diagnose.unfold import Unfolded
from jaxops.dispatch.kernel_call import kernel_p

# Up to here, one compilation is quicker than one for each kind of piece.
_LONGEST_PIECE = 600
# Up to here, optimising the machine code takes longer than all the runs.
_LIGHT_WORK = 10**7
EVERY_STEP = (0, 2**31 - 1)


class _Piece(NamedTuple):
    function: Any
    inputs: list[int]
    outputs: list[int]
    watches: slice
    last_read: list[int]


@functools.lru_cache(maxsize=512)
def _compiled(block: Block, is_light: bool) -> Any:
    def piece(lanes: int, switches: Any, window: Any, inputs: list[Lanes]) -> tuple[list[Lanes], Records]:
        return StepRunner(switches, window, lanes).block(block, inputs, Known())

    # XLA may otherwise skip a rounding, which another device or another fusion would make.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if is_light and jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0
    return jax.jit(piece, static_argnums=0, compiler_options=options)


def _multiplies(step: Step) -> bool:
    primitive = step.op.primitive if isinstance(step.op, Bind) else None
    return primitive is not None and (primitive.name in lists.PRODUCTS or primitive in (product_p, kernel_p))


def _cut(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """After each product and its rounding, which falls at the same place in each layer."""
    part: list[Step] = []
    is_complete = False
    for step in steps:
        if len(part) >= _LONGEST_PIECE or (
            is_complete and not (isinstance(step.op, Watch) and step.inputs == part[-1].outputs)
        ):
            yield part
            part, is_complete = [], False
        part.append(step)
        is_complete |= _multiplies(step) or bool(step.blocks)
    yield part


class Pieces:
    def __init__(self, program: Unfolded) -> None:
        self._program = program
        is_whole = len(program.steps) <= _LONGEST_PIECE or program.has_refs  # A ref can't leave a jit.
        needed, end = set(program.outputs), count_watches(program.steps)
        self._pieces: list[_Piece] = []
        for steps in reversed([program.steps] if is_whole else list(_cut(program.steps))):
            inputs, start = reads(steps), end - count_watches(steps)
            outputs = [value for step in steps for value in step.outputs if value in needed]
            block = renumbered(Block(tuple(inputs), tuple(steps), tuple(outputs)), {})
            function = _compiled(block, program.work < _LIGHT_WORK)
            last_read = [value for value in inputs if value not in needed]
            self._pieces.append(_Piece(function, inputs, outputs, slice(start, end), last_read))
            needed.update(inputs)
            end = start
        self._pieces.reverse()

    def run(
        self,
        inputs: Sequence[Any],
        switches: Sequence[int] | None = None,
        window: tuple[int, int] = EVERY_STEP,
        lanes: int = 1,
    ) -> tuple[list[Any], Records]:
        """The last lane's results. With no switches nothing is rounded, and only then are there records."""
        program, found = self._program, []
        given = program.consts | dict(zip(program.inputs, inputs, strict=True))
        known = {value: (array,) * lanes for value, array in given.items()}
        for piece in self._pieces:
            arrays = [known[value] for value in piece.inputs]
            own = None if switches is None else np.array(switches[piece.watches], np.int32)
            results, records = piece.function(lanes, own, np.array(window, np.int32), arrays)
            # Waiting for each piece keeps the later ones from taking their memory early.
            known.update(zip(piece.outputs, jax.block_until_ready(results), strict=True))
            found.append(Records(*map(np.asarray, records)))
            for value in piece.last_read:
                del known[value]
        results = [atom.array if isinstance(atom, Constant) else known[atom][-1] for atom in program.outputs]
        return results, Records.joined(found, np)
