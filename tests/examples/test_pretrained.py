"""SmolLM2's loss and gradients, against Transformers on PyTorch in float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.specs.float64 import f64
from tests.frozen.support import NF4
from tests.support import example

pytestmark = pytest.mark.pretrained

BATCH, WINDOW = 2, 65
# Its own text, so that the figures don't depend on the version of Python.
TEXT = """\
The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, wound the clockwork that
turned the lens, and wrote the weather in a ledger. On clear nights he could see the lamps of the fishing
boats, eleven miles out; in fog he could not see the rail of his own gallery, and rang the bell until morning.
A floating-point number has a sign, an exponent and a significand. Adding a small one to a large one loses the
small one's last digits, so a long sum should be kept in a wider format and rounded once, at the end.
def mean(values):
    return sum(values) / len(values)
"""


@functools.cache
def transformers_run(folder, dtype="float32"):
    """The text's tokens, the loss, and the gradients by name."""
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    tokens = torch.tensor(ids[: BATCH * WINDOW]).reshape(BATCH, WINDOW)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    # The model's own loss is float32 whatever its dtype.
    logits = model(tokens[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return ids, loss.item(), {name: leaf.grad.numpy() for name, leaf in model.named_parameters()}


@pytest.fixture(scope="module")
def smollm2():
    return example("pretrained").locate(example("pretrained").SMOLLM2)


def jax_run(folder, wrap):
    """The same, from `wrap` of the example's loss."""
    llama, pretrained = example("llama"), example("pretrained")
    config = pretrained.load_config(folder)
    assert config == llama.Config()
    ids = pretrained.tokenize(folder, config, TEXT)
    step = jax.jit(jax.value_and_grad(wrap(functools.partial(llama.loss, config))))
    loss, gradients = step(pretrained.load_params(folder, config), ids[: BATCH * WINDOW].reshape(BATCH, -1))
    return ids.tolist(), float(loss), pretrained.stored_tensors(gradients)


def errors(label, run, expected_run):
    """Relative errors: of the loss, of the whole gradient, and of its worst tensor."""
    (ids, loss, gradients), (expected_ids, expected_loss, expected) = run, expected_run
    assert (ids, gradients.keys()) == (expected_ids, expected.keys())
    off = np.array([np.linalg.norm(f64(gradients[name]) - exact) for name, exact in expected.items()])
    size = np.array([np.linalg.norm(f64(exact)) for exact in expected.values()])
    found = abs(loss / expected_loss - 1), np.linalg.norm(off) / np.linalg.norm(size), (off / size).max()
    print("\n{}: loss {:.1e}, gradient {:.1e}, worst tensor {:.1e}".format(label, *found))
    return np.array(found)


def test_float32_is_within_1e_3(smollm2):
    run = jax_run(smollm2, lambda loss: jaxops.autocast(loss, "f32", fuse=True))
    assert (errors("float32", run, transformers_run(smollm2))[:2] <= 1e-3).all()
    # Single tensors need a better oracle: PyTorch's float32 cross-entropy puts one of its own 1.1e-3 off.
    assert (errors("float32 against float64", run, transformers_run(smollm2, "float64")) <= 1e-3).all()


def test_bfloat16_is_no_further_off_than_plain_jax(smollm2):
    def cast(loss):
        return lambda params, tokens: loss(jax.tree.map(lambda x: x.astype(jnp.bfloat16), params), tokens)

    expected, fused = (
        transformers_run(smollm2),
        functools.partial(jaxops.autocast, policy="c=bf16", fuse=True),
    )
    ours = errors("jaxops bfloat16", jax_run(smollm2, fused), expected)
    assert (ours <= errors("plain bfloat16", jax_run(smollm2, cast), expected)).all()


def test_the_example_learns_and_transformers_loads_its_result(smollm2, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT * 5)
    options = ["--steps", "12", "--learning-rate", "3e-4", "--batch", "2", "--length", "64"]
    files = ["--text", str(tmp_path / "text"), "--output", str(tmp_path / "out")]
    monkeypatch.setattr("sys.argv", ["finetune.py", *options, *files])
    example("finetune").main()
    printed = capsys.readouterr().out
    assert "fused into gated_mlp: 30 a step" in printed
    first, *_, last = map(float, re.findall(r"validation loss (\S+)", printed))
    assert last < first / 2
    assert transformers_run(tmp_path / "out")[1] < transformers_run(smollm2)[1] / 2


@pytest.mark.filterwarnings("ignore:this device has no unit")
def test_int8_keeps_the_loss_and_the_gradient(smollm2):
    def in_8_bits(name):
        recipe = jaxops.Recipe(name, name, name, least_side=0)
        return jax_run(
            smollm2, functools.partial(jaxops.autocast, policy="c=bf16", fuse=True, quantize=recipe)
        )

    expected = jax_run(smollm2, lambda loss: loss)
    assert (errors("int8", in_8_bits("int8"), expected)[:2] <= [0.005, 0.15]).all()
    assert (errors("fp8", in_8_bits("fp8"), expected)[:2] <= [0.03, 0.5]).all()


def in_nf4(name, tensor):
    """As QLoRA has it: blocks of 64 along each layer's inputs."""
    if tensor.ndim == 1 or ".layers." not in name:
        return jnp.asarray(tensor, jnp.float32)
    blocks = f64(tensor).T.reshape(-1, 64)
    peaks = np.abs(blocks).max(1, keepdims=True)
    nearest = NF4[np.searchsorted((NF4[1:] + NF4[:-1]) / 2, blocks / peaks)]
    return jnp.asarray((nearest * peaks).reshape(tensor.T.shape).T, jnp.float32)


def test_int8_weights_keep_the_loss_and_nf4_costs_what_qloras_does(smollm2):
    llama, pretrained = example("llama"), example("pretrained")
    config = pretrained.load_config(smollm2)
    tokens = pretrained.tokenize(smollm2, config, TEXT)[None]
    loss = jax.jit(jaxops.autocast(functools.partial(llama.loss, config), "c=bf16", fuse=True))
    loaders = [functools.partial(example("finetune").frozen_weight, each) for each in (None, "int8", "nf4")]
    wide, int8, nf4, qlora = (
        float(loss(pretrained.load_params(smollm2, config, each), tokens)) for each in (*loaders, in_nf4)
    )
    print(f"\nint8 {int8 / wide - 1:+.2%}, nf4 {nf4 / wide - 1:+.2%}")
    assert (int8, nf4) == pytest.approx((wide, qlora), rel=0.005)
