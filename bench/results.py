"""What is measured for a case, and how it prints."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.tuning.timing import Timing

OURS, PLAIN = "jaxops", "jax"
SAME_AS_DEFAULT = "it is what the default chose"
_LINE = "{:<15} {:<15} {:<8} {:<10} {:>14} {:>5} {:>14} {:>7} {:>7} {:>11}  {}"
HEADER = _LINE.format(
    "op", "size", "dtype", "ran", "jaxops", "limit", "plain JAX", "ratio", "fastest", "temp MiB", "others"
)
LEGEND = """\
Times are medians, with half the interquartile range. A ratio over 1 means that jaxops is faster.
limit: the share reached of the peak or the bandwidth. fastest: the ratio to the fastest peer.
temp: jaxops / plain JAX."""


@dataclasses.dataclass(frozen=True)
class Result:
    timing: Timing
    is_peer: bool
    ran: str = ""
    temporary_bytes: int | None = None
    scaled_from: str = ""  # The smaller size that a hopelessly slow peer was timed on.


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    size: str
    dtype: str
    limit_seconds: float | None
    kernels: list[tuple[str, str, str]]  # The default's choices: each stage, its implementation and why.
    results: dict[str, Result]
    skipped: dict[str, str]
    failed: dict[str, str]

    def ratio(self, name: str | None) -> float | None:
        if name not in self.results or OURS not in self.results:
            return None
        return self.results[name].timing.median / self.results[OURS].timing.median

    @property
    def fastest_peer(self) -> str | None:
        peers = {name: result.timing.median for name, result in self.results.items() if result.is_peer}
        return min(peers, key=peers.__getitem__, default=None)

    @property
    def share_of_limit(self) -> float | None:
        if self.limit_seconds is None or OURS not in self.results:
            return None
        return self.limit_seconds / self.results[OURS].timing.median

    @property
    def behind_best(self) -> float:
        """How much longer the default takes than the best named implementation, as a share."""
        ratios = [self.ratio(name) for name, result in self.results.items() if not result.is_peer]
        return 1 / min(filter(None, ratios), default=1) - 1

    def as_json(self) -> dict[str, Any]:
        ratios = {name: self.ratio(name) for name in self.results}
        return dataclasses.asdict(self) | {
            "ratios": ratios,
            "fastest_peer": self.fastest_peer,
            "share_of_limit": self.share_of_limit,
        }

    def _other(self, name: str) -> str:
        result, ratio = self.results[name], self.ratio(name)
        mark = result.scaled_from and f" (scaled from {result.scaled_from})"
        return f"{name} {f'{ratio:.2f}x' if ratio else result.timing}{mark}"

    def __str__(self) -> str:
        ours, plain = pair = self.results.get(OURS), self.results.get(PLAIN)
        sizes = [result and result.temporary_bytes for result in pair]
        line = _LINE.format(
            *(self.op, self.size, self.dtype, ours.ran if ours else "-", str(ours.timing) if ours else "-"),
            _or_dash("{:.0%}", self.share_of_limit),
            str(plain.timing) if plain else "-",
            *(_or_dash("{:.2f}x", self.ratio(name)) for name in (PLAIN, self.fastest_peer)),
            " / ".join(_or_dash("{:.0f}", size and size / 2**20) for size in sizes),
            ", ".join(self._other(name) for name in self.results if name not in (OURS, PLAIN)),
        )
        return "\n".join([line.rstrip(), *(f"  FAILED: {name}: {why}" for name, why in self.failed.items())])


def _or_dash(template: str, value: Any) -> str:
    return "-" if value is None else template.format(value)


def summary(rows: Sequence[Row]) -> Iterator[str]:
    ratios = collections.defaultdict(list)
    for row in rows:
        if ratio := row.ratio(PLAIN):
            ratios[row.op, row.dtype].append((ratio, row.size))
    for (op, dtype), pairs in ratios.items():
        if len(pairs) > 1:
            mean, (least, size) = statistics.geometric_mean(ratio for ratio, _ in pairs), min(pairs)
            yield f"{op} in {dtype}: {mean:.2f}x plain JAX (geometric mean); least {least:.2f}x, at {size}"
    if any(name != OURS and not result.is_peer for row in rows for name, result in row.results.items()):
        behind = [f"{row.op} {row.size} {row.behind_best:.0%}" for row in rows if row.behind_best > 0.05]
        yield f"Rows within 5% of the best implementation: {len(rows) - len(behind)} of {len(rows)}"
        yield from [f"It is behind in: {', '.join(behind)}"] * bool(behind)
    for name, why in dict.fromkeys(pair for row in rows for pair in row.skipped.items()):
        if why != SAME_AS_DEFAULT:
            yield f"Left out of some rows: {name}: {why}"
