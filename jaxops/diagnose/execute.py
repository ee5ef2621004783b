"""Runs steps under a trace, and keeps the records of their watches."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.diagnose import records
from jaxops.diagnose.lanes import Lanes, bind, wide
from jaxops.diagnose.records import Records
from jaxops.diagnose.steps import (
    Atom,
    Bind,
    Block,
    Constant,
    Scan,
    ShardMap,
    Step,
    Watch,
    While,
    count_watches,
)

Known = collections.ChainMap[int, Lanes]


@dataclasses.dataclass(frozen=True)
class StepRunner:
    """It either rounds, as the switches say, or with None it measures. Doing both would slow every run."""

    switches: Array | None
    window: Array  # The first and the last step at which switches can be on.
    lanes: int
    first: int = 0  # The number of the next watch.
    step: Any = 0
    axes: frozenset[Any] = frozenset()  # Of the meshes around, if their types say what varies.

    def _joined(self, *parts: Records | int) -> Records:
        """A number stands for so many idle watches. A loop's carry must keep varying over the same axes."""
        if self.switches is not None:
            return Records.empty(0)
        found = Records.joined([Records.empty(each) if isinstance(each, int) else each for each in parts])
        zero = lax.pcast(np.int32(0), tuple(self.axes), to="varying") if self.axes else 0
        return jax.tree.map(lambda column: column + zero, found)

    def block(self, block: Block, inputs: Sequence[Lanes], around: Known) -> tuple[list[Lanes], Records]:
        known = around.new_child(dict(zip(block.inputs, inputs, strict=True)))

        def read(atom: Atom) -> Lanes:
            return (atom.array,) * self.lanes if isinstance(atom, Constant) else known[atom]

        parts, place = [], self.first
        pending: list[Any] = []

        def flush() -> None:
            if pending:
                parts.append(records.recorded(pending, self.step))
                pending.clear()

        is_on = (self.window[0] <= self.step) & (self.step <= self.window[1])
        for step in block.steps:
            values = [read(atom) for atom in step.inputs]
            if isinstance(step.op, Bind):
                results = bind(step.op, values, self.lanes)
            elif isinstance(step.op, Watch):
                *exact, x = wide(values[0])
                if self.switches is None:
                    pending.append((x, step.op.dtype))
                else:
                    x = records.rounded(x, step.op.dtype, jnp.where(is_on, self.switches[place], records.OFF))
                results = [(*exact, x)]
            else:
                flush()
                results, found = dataclasses.replace(self, first=place)._nested(step, values, known)
                parts.append(found)
            place += count_watches([step])
            known.update(zip(step.outputs, results, strict=True))
        flush()
        return [read(atom) for atom in block.outputs], self._joined(*parts)

    def _wide_block(
        self, block: Block, inputs: Sequence[Lanes], around: Known
    ) -> tuple[list[Lanes], Records]:
        """An argument may be in 16 bits, and a loop's or a branch's dtypes must agree."""
        results, found = self.block(block, inputs, around)
        return wide(results), found

    def _nested(self, step: Step, inputs: list[Lanes], known: Known) -> tuple[list[Lanes], Records]:
        if isinstance(step.op, Scan):
            return self._scan(step.op, step.blocks[0], inputs, known)
        if isinstance(step.op, ShardMap):
            return self._shard_map(step.op, step.blocks[0], inputs, known)
        if isinstance(step.op, While):
            return self._while(step.op, step.blocks, inputs, known)
        return self._cond(step.blocks, inputs[0][0], known)

    def _scan(self, op: Scan, body: Block, inputs: list[Lanes], known: Known) -> Any:
        def advance(state: Any, sliced: Any) -> Any:
            (carry, so_far), (index, arrays) = state, sliced
            runner = dataclasses.replace(self, step=self.step * op.length + index) if op.is_users else self
            results, found = runner._wide_block(body, [*carry, *arrays], known)
            return (results[: op.carried], so_far.then(found)), results[op.carried :]

        start = wide(inputs[: op.carried]), self._joined(count_watches(body.steps))
        scanned = jnp.arange(op.length, dtype=np.int32), inputs[op.carried :]
        (carry, found), stacked = lax.scan(advance, start, scanned, reverse=op.reverse)
        return [*carry, *stacked], found

    def _while(self, op: While, blocks: Sequence[Block], inputs: list[Lanes], known: Known) -> Any:
        condition, body = blocks
        skipped = count_watches(condition.steps)

        def goes_on(carry: list[Lanes]) -> Array:
            return self.block(condition, carry, known)[0][0][0]

        def advance(state: Any) -> Any:
            carry, so_far, index = state
            runner = dataclasses.replace(
                self, first=self.first + skipped, step=index if op.is_users else self.step
            )
            results, found = runner._wide_block(body, carry, known)
            if (each := goes_on(carry)).ndim:  # Under `vmap`, the examples that are done keep their carry.
                results = jax.tree.map(functools.partial(_by_example, each), results, carry)
            return results, so_far.then(found), index + 1

        start = wide(inputs), self._joined(count_watches(body.steps)), np.int32(0)
        carry, found, _ = lax.while_loop(lambda state: goes_on(state[0]).any(), advance, start)
        return carry, self._joined(skipped, found)

    def _cond(self, blocks: Sequence[Block], index: Array, known: Known) -> Any:
        counts = [count_watches(block.steps) for block in blocks]

        def branch(place: int) -> Any:
            runner = dataclasses.replace(self, first=self.first + sum(counts[:place]))
            results, found = runner._wide_block(blocks[place], [], known)
            return results, self._joined(*counts[:place], found, *counts[place + 1 :])

        return lax.switch(index, [functools.partial(branch, place) for place in range(len(blocks))])

    def _shard_map(self, op: ShardMap, body: Block, inputs: list[Lanes], known: Known) -> Any:
        def local(*shards: Lanes) -> Any:
            runner = dataclasses.replace(self, axes=self.axes | op.axes if op.check_vma else frozenset())
            results, found = runner.block(body, shards, known)
            return tuple(results), found.across(tuple(op.axes)) if len(found.peak) else Records.empty(0)

        results, found = jax.shard_map(
            local,
            mesh=op.mesh,
            in_specs=tuple(op.in_specs),
            out_specs=(tuple(op.out_specs), jax.P()),
            axis_names=op.axes,
            check_vma=op.check_vma,
        )(*inputs)
        return list(results), found


def _by_example(is_new: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(is_new, new.shape, range(is_new.ndim)), new, old)
