"""The command line of finetune.py."""

import argparse
import contextlib
import math
import os
from pathlib import Path

import arguments
import corpus
import pretrained

_TOKENS_A_STEP, _SHORTEST, _MOST_SEQUENCES = 2048, 128, 4


def _text(path: str) -> str:
    text = arguments.contents(path, lambda file: file.read_text(encoding="utf-8-sig"))
    if "\0" in text:
        raise argparse.ArgumentTypeError(
            f"{path!r} holds NUL characters, as UTF-16 does; save it as UTF-8 text"
        )
    return text


def _name(text: str) -> str:
    return text.strip().lower()


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, such as 1e-4; got {text!r}")


def _new_folder(text: str) -> Path:
    """Checked before training, so that neither the run nor an earlier model is lost."""
    path = Path(text).expanduser()
    if os.path.lexists(path) and (not path.is_dir() or arguments.contents(text, os.listdir)):
        raise argparse.ArgumentTypeError(f"expected a new or empty folder; got {text!r}")
    existing = next(filter(os.path.lexists, (path, *path.absolute().parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise argparse.ArgumentTypeError(f"can't write {text!r}: {existing} isn't a writable folder")
    return path


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--text", type=_text, metavar="FILE", help="in UTF-8 (default: Python's language reference)")
    add("--model", default=pretrained.SMOLLM2, help="a folder, or a name on the hub (default: %(default)s)")
    add("--output", type=_new_folder, metavar="FOLDER", help="save the result here, for Transformers too")
    add("--steps", type=arguments.count, default=20, help="training steps (default: %(default)s)")
    add(
        "--batch",
        type=arguments.count,
        help=f"sequences a step (default: to fill {_TOKENS_A_STEP} tokens, from 1 to {_MOST_SEQUENCES})",
    )
    add(
        "--length",
        type=arguments.count,
        help=f"tokens a sequence (default: {_TOKENS_A_STEP}, if the text is long enough)",
    )
    add("--learning-rate", type=_rate, metavar="RATE", help="at first (default: 1e-4, or 1e-3 with --lora)")
    add(
        "--lora",
        type=arguments.count,
        metavar="RANK",
        help="freeze the model, and train adapters of this rank",
    )
    add(
        "--weights",
        type=_name,
        choices=["int8", "nf4"],
        help="with --lora, store the frozen layers like this",
    )
    add("--no-autocast", action="store_true", help="leave autocast out, and train in float32")
    add("--quantize", type=_name, choices=["int8", "fp8"], help="run the large layers' matmuls in 8 bits")
    options = parser.parse_args()
    for name in ("quantize", "weights"):
        if options.no_autocast and (value := getattr(options, name)):
            parser.error(f"--{name} {value} works through autocast, so it can't go with --no-autocast")
    if options.weights and not options.lora:
        parser.error(
            f"--weights {options.weights} freezes the model, so it needs adapters, as with --lora 16"
        )
    options.learning_rate = options.learning_rate or (1e-3 if options.lora else 1e-4)
    if options.text is None:
        options.text = corpus.PYTHON_REFERENCE
    return options


def fit_to_text(options: argparse.Namespace, tokens: int) -> None:
    """Fills in the length and the batch, if they were left out."""
    longest = tokens // corpus.HELD_OUT_ONE_IN - 1
    options.length = options.length or min(max(longest, _SHORTEST), _TOKENS_A_STEP)
    options.batch = options.batch or min(max(_TOKENS_A_STEP // options.length, 1), _MOST_SEQUENCES)
