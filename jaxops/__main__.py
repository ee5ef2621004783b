"""`python -m jaxops check` and `python -m jaxops tune`"""

import argparse
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxops import tuning
from jaxops.base.settings import IMPLEMENTATIONS
from jaxops.ops.registry import SPECS
from jaxops.ops.specs.samples import DTYPES
from jaxops.tuning import device_check
from jaxops.tuning.plan import tuned_specs
from jaxops.tuning.run import SECONDS
from jaxops.tuning.timing import keep_freed_memory


def output_file(text: str) -> Path:
    """Refused at once, and not after minutes of work."""
    path = Path(text).expanduser()
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(
            f"expected a file that can be written, in a folder that exists; got {text!r}"
        )
    return path


def seconds(text: str) -> float:
    """argparse shows this function's name when it raises."""
    if not 0 < float(text) <= math.inf:
        raise ValueError(text)
    return float(text)


def _add_filters(add: Callable[..., Any], **choices: Iterable[str]) -> None:
    for flag, names in choices.items():
        add(f"--{flag}", nargs="+", type=str.lower, choices=list(names), help="only these")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxops")
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser(
        "check", help=device_check.__doc__, description=device_check.__doc__
    ).add_argument
    add("--interpret", action="store_true", help="also interpret the GPU and TPU kernels, on small arrays")
    _add_filters(add, ops=SPECS, dtypes=DTYPES, implementations=IMPLEMENTATIONS)

    add = commands.add_parser("tune", help=tuning.__doc__, description=tuning.__doc__).add_argument
    add("--output", type=output_file, required=True, metavar="FILE", help="write the winners here, as JSON")
    add(
        "--seconds",
        type=seconds,
        default=SECONDS,
        help="start no more work after this long (default: %(default)s)",
    )
    _add_filters(add, ops=tuned_specs(), dtypes=DTYPES)

    options = parser.parse_args(arguments)
    if options.command == "tune":
        keep_freed_memory()
        passed = tuning.tune(options.output, options.ops, options.dtypes, options.seconds)
    else:
        passed = device_check.report(
            options.implementations, options.ops, options.dtypes, interpret=options.interpret
        )
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
