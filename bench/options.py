"""The command line of `python -m bench`."""

import argparse
import importlib.util
import math
import re

from arguments import count

from bench import suites
from jaxops.__main__ import output_file
from jaxops.base.settings import IMPLEMENTATIONS

_DTYPES = ["bfloat16", "float16", "float32"]
_USUAL_PARTS = ["ops", "demo", "mlps", "optimizer"]
_STEPS = [
    "long-context",
    "short-context",
    "gpt2",
    "vit",
    "experts",
    "resnet",
    "resnet50",
    "mobilenet",
    "unet",
]
_PARTS = [*_USUAL_PARTS, "smollm2", *_STEPS, "steps"]


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.strip().lower())
    if len(sizes) not in (2, 3, 4) or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected MxKxN, MxN or BxTxNxH, such as 64x128x256; got {text!r}")
    return tuple(map(int, sizes))


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more; got {text!r}")


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=description)
    ops = list(suites.specs())
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="small sizes in bfloat16, without torch.compile or models")
    mode("--sweep", action="store_true", help="every op and implementation, from tiny to huge, in bfloat16")
    add(
        "--parts",
        nargs="+",
        type=str.lower,
        choices=_PARTS,
        help="default: the first four, or ops if any are chosen; steps stands for the models after smollm2",
    )
    add("--ops", nargs="+", type=str.lower, choices=ops, metavar="OP", help=", ".join(ops))
    add(
        "--shapes",
        nargs="+",
        type=_shape,
        help="MxKxN for matmuls, batch x tokens x heads x size for attention, and else MxN",
    )
    add("--dtypes", nargs="+", type=str.lower, choices=_DTYPES)
    add(
        "--implementations",
        nargs="+",
        type=str.lower,
        choices=IMPLEMENTATIONS,
        help="time these by name too (default: all, on an accelerator or in a sweep)",
    )
    add("--seconds", type=_seconds, help="least time spent timing each row")
    add("--rounds", type=count, help="least turns of each contender")
    add("--calls", type=count, help="calls queued before each wait (default: 1 on a CPU, and else 20)")
    add(
        "--malloc",
        choices=["keep", "default", "both"],
        help="whether glibc keeps freed memory (default: keep, then a whole run repeats a dtype without)",
    )
    add("--no-torch", action="store_true", help="leave PyTorch out")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--json", type=output_file, metavar="FILE", help="write every figure here")
    add(
        "--plot",
        type=output_file,
        metavar="FILE",
        help="draw the ratios here, as .svg or .png; needs matplotlib",
    )
    return parser


def parse(description: str | None, arguments: list[str] | None = None) -> argparse.Namespace:
    """What depends on the device stays None."""
    parser = _parser(description)
    options = parser.parse_args(arguments)
    brief = options.quick or options.sweep
    options.whole = not (brief or options.shapes or options.ops or options.parts)
    defaults = {
        "parts": _USUAL_PARTS if options.whole else ["ops"],
        "ops": list(suites.specs()) if options.sweep else suites.TABLE_OPS,
        "dtypes": _DTYPES[:1] if brief else _DTYPES,
        "seconds": 0.4 if brief else 2,
        "rounds": 3 if brief else 5,
    }
    vars(options).update({name: value for name, value in defaults.items() if getattr(options, name) is None})
    options.parts = [each for part in options.parts for each in (_STEPS if part == "steps" else [part])]
    if options.shapes and not suites.cases(options.ops, options.dtypes, options.shapes):
        parser.error(f"none of --ops {' '.join(options.ops)} takes any of the shapes {options.shapes}")
    if options.plot:
        if options.plot.suffix.lower() not in (".svg", ".png") or {"ops", *_STEPS}.isdisjoint(options.parts):
            parser.error(
                f"--plot draws the part ops or steps, as .svg or .png; got {options.plot} for {options.parts}"
            )
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--plot needs matplotlib: pip install matplotlib")
    return options
