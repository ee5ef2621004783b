"""Types of command-line arguments that the examples share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Contents = TypeVar("Contents")


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0; got {text!r}")
    return int(text)


def contents(path: str, read: Callable[[Path], Contents]) -> Contents:
    try:
        return read(Path(path).expanduser())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"can't read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path!r} must be saved as UTF-8 text: {error}") from None
