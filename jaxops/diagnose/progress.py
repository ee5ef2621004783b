"""Says on stderr what a long diagnosis is doing."""

import sys
from time import monotonic

_QUIET_SECONDS = 5


class Progress:
    def __init__(self, is_wanted: bool | None) -> None:
        self._start, self._is_wanted, self._runs = monotonic(), is_wanted, 0

    def __call__(self, purpose: str) -> None:
        self._runs += 1
        seconds = monotonic() - self._start
        if self._is_wanted or (self._is_wanted is None and seconds > _QUIET_SECONDS):
            print(f"diagnose: {seconds:.0f} s, run {self._runs}: {purpose}", file=sys.stderr, flush=True)
