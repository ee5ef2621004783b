"""Tuning files: how long each kernel took on one kind of device, and which won."""

import dataclasses
import functools
import json
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxops.base.version import __version__

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One stage at one size. A kernel is named like "ffi", or "ffi:2" for that implementation's second."""

    stage: str
    dtype: str
    form: str
    sizes: list[int]
    winner: str
    seconds: dict[str, float]
    doubted: list[str]  # The kernels that the built-in rules expect to be slower than XLA here.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """It is part of jit's cache key, by its path and content."""

    path: str
    content: bytes = dataclasses.field(repr=False)
    origin: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    entries: tuple[Entry, ...] = dataclasses.field(compare=False, repr=False)

    def why_not_for(self, device: str) -> str | None:
        for name, ours in origin(device).items():
            if self.origin[name] != ours:
                theirs = self.origin[name]
                return f"the tuning file {self.path} is ignored: its {name} is {theirs!r}, not {ours!r}"
        return None


def origin(device: str) -> dict[str, Any]:
    """All that must match for a file's timings to hold."""
    return {"format": FORMAT, "device": device, "jax": jax.__version__, "jaxops": __version__}


def to_text(device: str, entries: Iterable[Entry]) -> str:
    """With a line for each entry, so that two files can be compared."""
    head = json.dumps(origin(device)).removesuffix("}")
    lines = ",\n".join(json.dumps(dataclasses.asdict(entry)) for entry in entries)
    return f'{head}, "entries": [\n{lines}\n]}}\n'


def _field(record: Any, name: str, kind: type, fits: Callable[[Any], bool] = lambda value: True) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"expected an object with {name!r}; got {reprlib.repr(record)}")
    if type(record[name]) is not kind or not fits(record[name]):
        raise ValueError(f"{name!r} can't be {reprlib.repr(record[name])}")
    return record[name]


def _are_times(seconds: dict[str, Any]) -> bool:
    return "xla" in seconds and all(type(t) in (int, float) and 0 <= t < math.inf for t in seconds.values())


def _entry(record: Any) -> Entry:
    seconds = _field(record, "seconds", dict, _are_times)
    return Entry(
        stage=_field(record, "stage", str),
        dtype=_field(record, "dtype", str),
        form=_field(record, "form", str),
        sizes=_field(record, "sizes", list, lambda sizes: all(type(n) is int and n >= 0 for n in sizes)),
        winner=_field(record, "winner", str, seconds.__contains__),
        seconds=seconds,
        doubted=_field(record, "doubted", list, lambda names: all(type(name) is str for name in names)),
    )


def _parsed(path: str, content: bytes) -> Tuning:
    record = json.loads(content)
    found = {"format": _field(record, "format", int)}
    if found["format"] != FORMAT:
        return Tuning(path, content, found, ())
    found |= {name: _field(record, name, str) for name in ("device", "jax", "jaxops")}
    return Tuning(path, content, found, tuple(map(_entry, _field(record, "entries", list))))


def read(path: str | os.PathLike[str]) -> Tuning:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"tuning must be the path of a file, or None; got {reprlib.repr(path)}")
    try:
        return _parsed(os.fspath(path), Path(path).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"can't use '{os.fspath(path)}' as a tuning file: {error}. "
            "Make one with `python -m jaxops tune --output FILE`."
        ) from error


_read_once = functools.cache(read)


def from_environment() -> Tuning | None:
    """Read once, so that a file that is rewritten can't change a job as it runs."""
    path = os.environ.get("JAXOPS_TUNING", "").strip()
    return _read_once(path) if path else None
