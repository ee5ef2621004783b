"""`python -m jaxops check`"""

import argparse

from jaxops import device_check
from jaxops.ops.specs import SPECS
from jaxops.settings import IMPLEMENTATIONS
from jaxops.specs.samples import DTYPES


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxops")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser(
        "check", help=device_check.__doc__, description=device_check.__doc__
    ).add_argument
    add("--interpret", action="store_true", help="also interpret the GPU and TPU kernels, on small arrays")
    for flag, choices in (
        ("ops", SPECS),
        ("dtypes", DTYPES),
        ("implementations", IMPLEMENTATIONS),
    ):
        add(f"--{flag}", nargs="+", type=str.lower, choices=list(choices), help="only these")
    options = parser.parse_args(arguments)
    passed = device_check.report(
        options.implementations, options.ops, options.dtypes, interpret=options.interpret
    )
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
