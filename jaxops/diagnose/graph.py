"""Which values are made from which. Loops make cycles."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence

from jaxops.diagnose.steps import Atom


class StepGraph:
    def __init__(self) -> None:
        self.sources: dict[int, list[int]] = collections.defaultdict(list)
        self.readers: dict[int, list[int]] = collections.defaultdict(list)
        self.makers: dict[int, str] = {}  # The primitives' names.

    def link(self, inputs: Sequence[Atom], outputs: Sequence[int]) -> None:
        for source, result in itertools.product(inputs, outputs):
            if isinstance(source, int):
                self.sources[result].append(source)
                self.readers[source].append(result)

    def reached(
        self,
        start: Iterable[Atom],
        passes: Callable[[int], bool] = lambda value: True,
        backwards: bool = False,
    ) -> set[int]:
        """From the values in `start`, by way of those that `passes` accepts."""
        edges = self.sources if backwards else self.readers
        found = {atom for atom in start if isinstance(atom, int)}
        queue = list(found)
        for value in queue:
            for other in edges.get(value, ()):
                if other not in found and passes(other):
                    found.add(other)
                    queue.append(other)
        return found
