"""Lays open the primitives that keep their shape among the steps: scan, while, cond and shard_map."""

from collections.abc import Sequence
from typing import Any

from jaxops.backends.devices import default_platform
from jaxops.diagnose.sites import CallContext
from jaxops.diagnose.steps import Atom, Block, Cond, Scan, ShardMap, Step, While
from jaxops.diagnose.unfold import Unfolded
from jaxops.ir.calls import Call, alternatives, body_of, call_kind, carry_of, first_body_operand
from jaxops.ir.jaxprs import Equation


class Opened(Unfolded):
    """With every value in float32, and with loops, conditionals and `shard_map` laid open too."""

    widens = True

    def equation(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        methods = {
            Call.SCAN: self._scan,
            Call.WHILE: self._while,
            Call.COND: self._cond,
            Call.SHARD_MAP: self._shard_map,
        }
        return methods.get(call_kind(eqn), super().equation)(eqn, inputs, context)

    def block(self, jaxpr: Any, inputs: Sequence[Atom], own: tuple[int, ...], context: CallContext) -> Block:
        """The jaxpr takes values from around the block, and then the block's own inputs."""
        around, self.steps = self.steps, []
        outputs = self.inline(jaxpr, [*inputs, *own], context)
        steps, self.steps = self.steps, around
        return Block(own, tuple(steps), tuple(outputs))

    def _parts_of(self, wholes: Sequence[Atom]) -> tuple[int, ...]:
        parts = self.new(len(wholes))
        for whole, part in zip(wholes, parts, strict=True):
            self.same(whole, part)
        return parts

    def _carried_out(self, first: Sequence[Atom], body: Block) -> tuple[int, ...]:
        last = self.new(len(first))
        for start, taken, given, end in zip(first, body.inputs, body.outputs, last, strict=False):
            self.graph.link([start, given], [taken, end])
        return last

    def _add(
        self, op: Any, inputs: Sequence[Atom], outputs: tuple[int, ...], *blocks: Block
    ) -> Sequence[Atom]:
        self.steps.append(Step(op, tuple(inputs), outputs, blocks))
        return outputs

    def _scan(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        carry, length, reverse = carry_of(eqn), eqn.params["length"], eqn.params["reverse"]
        if not context.is_in_op:
            context = context._replace(loops=(*context.loops, (length, reverse)))
            self.scanned.update(atom for atom in inputs[carry.stop :] if atom not in self.stacked)
        own = *self.new(len(carry)), *self._parts_of(inputs[carry.stop :])
        body = self.block(body_of(eqn), inputs[: carry.start], own, context)
        last = self._carried_out(inputs[carry.start : carry.stop], body)
        op = Scan(length, reverse, len(carry), not context.is_in_op)
        stacked = self._parts_of(body.outputs[len(carry) :])
        self.stacked.update(stacked)
        return self._add(op, inputs[carry.start :], (*last, *stacked), body)

    def _while(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        first = first_body_operand(eqn)
        second = first + carry_of(eqn).start
        # A step's number is counted across the loops, which needs the lengths of all but the outermost.
        is_counted, carry = not (context.is_in_op or context.loops), inputs[second:]
        if is_counted:
            context = context._replace(loops=((0, False),))
        condition = self.block(eqn.params["cond_jaxpr"], inputs[:first], self.new(len(carry)), context)
        body = self.block(body_of(eqn), inputs[first:second], self.new(len(carry)), context)
        return self._add(While(is_counted), carry, self._carried_out(carry, body), condition, body)

    def _cond(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        branches = alternatives(eqn)
        if platforms := eqn.params.get("branches_platforms"):  # The others may not lower here.
            here = default_platform()
            chosen = next(i for i, names in enumerate(platforms) if names is None or here in names)
            return self.inline(branches[chosen], inputs[1:], context)
        blocks = [self.block(branch, inputs[1:], (), context) for branch in branches]
        outputs = self.new(len(eqn.outvars))
        for place, result in enumerate(outputs):
            self.graph.link([block.outputs[place] for block in blocks], [result])
        return self._add(Cond(), inputs[:1], outputs, *blocks)

    def _shard_map(self, eqn: Equation, inputs: list[Atom], context: CallContext) -> Sequence[Atom]:
        names = ("mesh", "in_specs", "out_specs", "newly_manual_axes", "check_vma")
        op = ShardMap(*(eqn.params[name] for name in names))
        body = self.block(body_of(eqn), [], self._parts_of(inputs), context)
        return self._add(op, inputs, self._parts_of(body.outputs), body)
