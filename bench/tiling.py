"""Times the regions that only tiling takes, alone and as the loss of a small Llama, beside plain bfloat16."""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import llama

import jaxops
from bench.zoo import post_training
from bench.zoo.llama_variants import Llama
from jaxops.tuning.timing import interleaved

_ROW = "{:<16} {:>8} {:>14} {:>26}"


def cases(length: int, width: int, classes: int) -> Iterator[tuple[str, post_training.Loss, Any, Any]]:
    for name in post_training.REGIONS:
        yield name, *post_training.region(name, 1, length, width, classes)
    config = llama.Config(
        vocab_size=classes,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=width // 8,
        tie_word_embeddings=False,
    )
    tokens = jax.random.randint(jax.random.key(0), (2, length // 2 + 1), 0, classes)
    for name, loss in (("llama-grpo", post_training.grpo), ("llama-own-rule", post_training.own_rule)):
        model = Llama(config, head_loss=loss)
        yield name, model.loss, model.init(jax.random.key(0)), tokens


def _measure(name: str, loss: post_training.Loss, *inputs: Any, seconds: float) -> None:
    losses = jaxops.autocast(loss, "c=bf16", fuse=True), post_training.in_bfloat16(loss)
    programs: list[Any] = [jax.jit(jax.value_and_grad(each)).lower(*inputs).compile() for each in losses]
    runs = {
        place: lambda each=each: jax.block_until_ready(each(*inputs)) for place, each in enumerate(programs)
    }
    ours, plain = (float(run()[0]) for run in runs.values())
    if not abs(ours - plain) <= 0.05 * abs(plain) + 0.01:
        raise FloatingPointError(f"the losses of {name} disagree: {ours} and {plain}")
    ours, plain = (timing.median for timing in interleaved(runs, seconds).values())
    memory = " / ".join(f"{each.memory_analysis().temp_size_in_bytes / 2**20:,.0f}" for each in programs)
    print(_ROW.format(name, f"{ours * 1e3:.0f}", f"{plain / ours:.2f}x", memory), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tiling", description=__doc__)
    for name, default in (("tokens", 2048), ("width", 512), ("classes", 32000), ("seconds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    print(_ROW.format("region", "ms", "against plain", "temporary MiB, ours / plain"))
    for case in cases(options.tokens, options.width, options.classes):
        _measure(*case, seconds=options.seconds)


if __name__ == "__main__":
    main()
