"""Estimates a step's time. Each kernel takes the longer of its bytes and its FLOPs at the card's rates.

It is a model, and no timing. It leaves out the time of communication, and counts a convolution by its bytes.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

from bench.h100.card import ATTENTION_CALL
from bench.h100.hlo import ENTRY, Instruction, computations

# The bandwidth and the 16-bit rate were measured on an H100. The others are assumed.
_BYTES_PER_SECOND, _LAUNCH_SECONDS, _WAIT_SECONDS = 3e12, 2e-6, 20e-6
_FLOPS_BY_BITS, _ATTENTION_FLOPS = {8: 1500e12, 16: 798e12, 32: 400e12}, 450e12
_FREE = re.compile("bitcast|constant|get-tuple-element|opt-barrier|parameter|tuple|partition-id|.*-done")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float = 0
    moved: float = 0  # Bytes to and from the card's memory.
    sent: float = 0  # Bytes of collectives.
    waits: float = 0  # Of the host: for a conditional, or a turn of a loop whose length it doesn't know.

    def times(self, count: int) -> "Cost":
        return Cost(*(count * each for each in dataclasses.astuple(self)))


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(dataclasses.astuple, costs), strict=True)))


def _stored(instruction: Instruction) -> Instruction:
    return _stored(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction


def _bytes_read(parameter: Instruction, body: list[Instruction]) -> float:
    """Less than all of it, if it is only sliced, or updated in place."""
    read = 0.0
    for user in (each for each in body if each.opcode != "bitcast"):
        places = [place for place, operand in enumerate(user.operands) if _stored(operand) is parameter]
        if places == [0] and user.opcode in ("slice", "dynamic-slice", "gather"):
            read += user.bytes
        elif places and (places, user.opcode) != ([0], "dynamic-update-slice"):
            return parameter.bytes
    return min(read, parameter.bytes)


def _fusion_bytes(body: list[Instruction]) -> float:
    results = map(_stored, body[-1].operands if body[-1].opcode == "tuple" else body[-1:])
    written = (each.operands[1] if each.opcode == "dynamic-update-slice" else each for each in results)
    read = (_bytes_read(each, body) for each in body if each.opcode == "parameter")
    return sum(read) + sum(each.bytes for each in written)


def _arithmetic_seconds(call: Instruction) -> float:
    if ATTENTION_CALL in call.find('custom_call_target="(.*?)"'):
        query, key = (operand.results[0].shape for operand in call.operands[:2])
        products = 5 if f"{ATTENTION_CALL}_backward" in call.line else 2
        return products * math.prod(query) * key[1] * (1 if "CAUSAL" in call.line else 2) / _ATTENTION_FLOPS
    if axes := call.find(r'"lhs_contracting_dimensions":\[(.*?)\]'):
        left = call.operands[0].results[0]
        depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * depth * math.prod(call.results[0].shape) / _FLOPS_BY_BITS[left.bits]
    return 0


def _sent(collective: Instruction) -> float:
    given = sum(operand.bytes for operand in collective.operands)
    if not collective.opcode.startswith("all-gather"):
        return given
    return collective.bytes - given if collective.opcode.endswith("-start") else collective.bytes


class Program:
    def __init__(self, text: str) -> None:
        self._bodies = computations(text)

    def _kernel(self, kernel: Instruction) -> Cost:
        calls = [kernel]
        if kernel.opcode in ("fusion", "fusion-start"):
            calls = self._bodies[kernel.callees("calls")[0]]  # One may be cuBLAS, on slices of the operands.
            moved = _fusion_bytes(calls)
        else:
            has_workspace = kernel.find('custom_call_target="(__cu)')
            written = kernel.results[0].bytes if has_workspace else kernel.bytes
            moved = written + sum(operand.bytes for operand in kernel.operands)
        arithmetic = sum(map(_arithmetic_seconds, calls))
        return Cost(_LAUNCH_SECONDS + max(moved / _BYTES_PER_SECOND, arithmetic), moved)

    def costs(self, name: str = ENTRY) -> Iterator[tuple[Instruction, Cost]]:
        """A loop whose length isn't known counts once, and a conditional counts its dearest branch."""
        wait = Cost(_WAIT_SECONDS, waits=1)
        for each in (each for each in self._bodies[name] if not _FREE.fullmatch(each.opcode)):
            if each.opcode == "while":
                turns = each.find(r'"known_trip_count":\{"n":"(\d+)"')
                body = self.costs(each.callees("body")[0])
                yield from ((inner, cost.times(int(turns or 1))) for inner, cost in body)
                yield from [] if turns else [(each, wait)]
            elif each.opcode == "conditional":
                branches = each.callees("branch_computations|true_computation|false_computation")
                yield each, _total([wait, max(map(self.cost, branches), key=lambda cost: cost.seconds)])
            elif each.opcode in ("call", "async-start"):
                yield from self.costs(each.callees("to_apply|calls")[0])
            elif each.opcode.startswith(_COLLECTIVES):
                yield each, Cost(sent=_sent(each))
            else:
                yield each, self._kernel(each)

    def cost(self, name: str = ENTRY) -> Cost:
        return _total(cost for _, cost in self.costs(name))
