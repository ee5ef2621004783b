"""Estimates one gradient of each model on H100s, from a compile with no card.

Its rivals are the model cast to bfloat16 ("plain"), and the same with a call to cuDNN ("expert").
"""

import argparse
import math

import jax

from bench.h100 import card, measure
from bench.h100.models import EXPERT, IN_16_BITS, MODELS, OURS, PLAIN

_ROW = "{:<18} {:<7} {:>8} {:>7} {:>9} {:>14} {:>8} {:>6}"


def _print(name: str, figures: dict[str, measure.Figures]) -> None:
    for variant in (each for each in (PLAIN, EXPERT, IN_16_BITS, OURS) if each in figures):
        cost, temporary = figures[variant].cost, figures[variant].temporary
        cells = (
            f"{cost.seconds * 1e3:.2f}",
            f"{cost.seconds / figures[OURS].cost.seconds:.2f}x",
            *(f"{each:.0f}" for each in (cost.moved / 1e6, temporary / 2**20, cost.sent / 1e6, cost.waits)),
        )
        print(_ROW.format(name, variant, *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.h100", description=__doc__)
    parser.add_argument("--models", nargs="+", type=str.lower, choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--timed", action="store_true", help="time the steps on the attached cards instead")
    options = parser.parse_args()
    if not options.timed:
        jax.config.update("jax_platforms", "cpu")
    try:
        cards = jax.devices("cuda") if options.timed else card.devices(8)
    except RuntimeError as error:
        needs = "an NVIDIA GPU" if options.timed else 'pip install "jax[cuda13-local]" nvidia-cuda-nvcc'
        parser.error(f"{error}\nIt needs {needs}")
    how = f"Times were measured on {cards[0].device_kind}" if options.timed else "Times are estimates"
    print(f"JAX {jax.__version__}. {how}. A ratio over 1 means that jaxops is faster.")
    print(_ROW.format("model", "variant", "ms", "ratio", "moved MB", "temporary MiB", "sent MB", "waits"))
    for name in options.models:
        model = MODELS[name]()
        if math.prod(model.cards) > len(cards):
            print(f"{name} needs {math.prod(model.cards)} cards")
        else:
            _print(name, measure.timed(model, seconds=1) if options.timed else measure.estimated(model))


if __name__ == "__main__":
    main()
