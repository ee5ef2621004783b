"""Reads the text of a compiled program."""

import dataclasses
import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?(%[\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\w*\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")
ENTRY = "ENTRY"


class Buffer(NamedTuple):
    bits: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> float:
        return self.bits / 8 * math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    results: list[Buffer]
    operands: list["Instruction"]
    line: str

    @property
    def bytes(self) -> float:
        return sum(result.bytes for result in self.results)

    def find(self, pattern: str) -> str:
        """The pattern's group, or nothing."""
        match = re.search(pattern, self.line)
        return match[1] if match else ""

    def callees(self, attributes: str) -> list[str]:
        lists = re.findall(rf"\b(?:{attributes})=(\{{.*?\}}|%[\w.-]+)", self.line)
        return _NAME.findall(" ".join(lists))


def computations(text: str) -> dict[str, list[Instruction]]:
    """Each one's instructions, in order."""
    found: dict[str, dict[str, Instruction]] = {}
    body: dict[str, Instruction] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = found[ENTRY if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            name, types, opcode, operands = match.groups()
            results = [
                Buffer(int(bits or 8), tuple(map(int, re.findall(r"\d+", sizes))))
                for bits, sizes in _ARRAY.findall(types)
            ]
            body[name] = Instruction(opcode, results, [body[each] for each in _NAME.findall(operands)], line)
    return {name: list(body.values()) for name, body in found.items()}
