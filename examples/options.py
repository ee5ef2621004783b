"""The command line of train_lm.py."""

import argparse
from pathlib import Path

import corpus
import transformer
from arguments import contents, count

import jaxops

BATCH = 32
WINDOW = transformer.CONTEXT + 1
# The held-out part must have room for a window.
MIN_TEXT_BYTES = corpus.HELD_OUT_ONE_IN * WINDOW


def _text(path: str) -> bytes:
    text = contents(path, Path.read_bytes)
    if len(text) < MIN_TEXT_BYTES:
        raise argparse.ArgumentTypeError(
            f"{path!r} has {len(text)} bytes, and at least {MIN_TEXT_BYTES} are needed"
        )
    return text


def _policy(text: str) -> jaxops.Policy:
    try:
        return jaxops.get_policy(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _checkpoint(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists; got {text!r}")
    return path


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--text", type=_text, metavar="FILE", help="read as raw bytes (default: Python's language reference)")
    add("--steps", type=count, default=360, help="training steps (default: %(default)s)")
    add(
        "--policy",
        type=_policy,
        default="p=f32,c=bf16,o=f32",
        help="such as c=f16 or f32 (default: %(default)s)",
    )
    add(
        "--checkpoint",
        type=_checkpoint,
        metavar="FILE",
        help="save here at each validation, and resume from it",
    )
    add("--stop-after", type=count, metavar="STEP", help="stop early, to try resuming")
    add("--inject-overflow", type=count, metavar="STEP", help="make this step's gradient infinite")
    add("--devices", type=count, default=1, help="devices in all to share each batch; simulated on a CPU")
    add("--processes", type=count, default=1, help="processes on this machine to share the devices")
    add("--no-timing", action="store_true", help="skip the comparison with plain JAX")
    add(
        "--worker", nargs=2, type=int, help=argparse.SUPPRESS
    )  # The process's index, and the coordinator's port.
    options = parser.parse_args()
    if options.devices == 1:
        options.devices = options.processes
    if BATCH % options.devices:
        parser.error(f"--devices must divide the batch of {BATCH}; got {options.devices}")
    if options.devices % options.processes:
        parser.error(f"--processes must divide --devices {options.devices}; got {options.processes}")
    return options
