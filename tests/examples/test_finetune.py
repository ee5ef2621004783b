"""examples/finetune.py, on a tiny random checkpoint in Transformers' format."""

import argparse
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxops.ops.specs.float64 import f64
from tests.constants import BF16, F32
from tests.support import example

TEXT = "un café,\ndeux cafés.\n" * 10
VOCABULARY = {character: index for index, character in enumerate(["?", *sorted(set(TEXT))])}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "torch_dtype": "bfloat16",
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "model": {"type": "BPE", "vocab": VOCABULARY, "merges": [], "unk_token": "?"},
}
SHAPES = {
    "model.embed_tokens": (16, 8),
    "model.layers.0.input_layernorm": (8,),
    "model.layers.0.self_attn.q_proj": (8, 8),
    "model.layers.0.self_attn.k_proj": (4, 8),
    "model.layers.0.self_attn.v_proj": (4, 8),
    "model.layers.0.self_attn.o_proj": (8, 8),
    "model.layers.0.post_attention_layernorm": (8,),
    "model.layers.0.mlp.gate_proj": (12, 8),
    "model.layers.0.mlp.up_proj": (12, 8),
    "model.layers.0.mlp.down_proj": (8, 12),
    "model.norm": (8,),
    "lm_head": (16, 8),
}
TENSORS = {
    f"{name}.weight": np.random.default_rng(seed).normal(len(shape) == 1, 0.3, shape).astype(BF16)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    safetensors.numpy.save_file(TENSORS, folder / "model.safetensors")
    return folder


@pytest.fixture
def finetune(model, monkeypatch, capsys):
    """Returns what a run printed, and whether it ended well."""

    def run(*arguments):
        usual = ["--model", str(model), "--text", "text.txt", "--length", "8", "--learning-rate", "0.05"]
        monkeypatch.setattr(sys, "argv", ["finetune.py", *usual, *arguments])
        try:
            example("finetune").main()
        except SystemExit as stop:
            return "".join(capsys.readouterr()) + str(stop), False
        return capsys.readouterr().out, True

    return run


def losses(printed):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", printed)]


@pytest.mark.parametrize(
    ("given", "tokens", "expected"),
    [
        ((None, None), 10**6, (1, 2048)),
        ((None, None), 3010, (4, 300)),
        ((None, None), 50, (4, 128)),
        ((None, 1024), 10**6, (2, 1024)),
        ((None, 8192), 10**6, (1, 8192)),
        ((3, None), 10**6, (3, 2048)),
    ],
)
def test_the_default_length_is_realistic_and_fits_the_text(given, tokens, expected):
    options = argparse.Namespace(batch=given[0], length=given[1])
    example("finetune_options").fit_to_text(options, tokens)
    assert (options.batch, options.length) == expected


def test_it_learns_through_the_fused_kernels_and_saves(finetune, model):
    printed, succeeded = finetune("--output", "new/folder")
    assert succeeded, printed
    assert re.search(r"4x8 tokens takes \d+ MiB.*\n[\d,]+ tokens a second", printed, re.DOTALL)
    assert "189 tokens to train on, 21 held out" in printed
    assert "fused into gated_mlp + silu: 1 a step" in printed
    assert re.search(r"linear_backward: \d+ a step on ffi", printed)
    assert losses(printed)[-1] < losses(printed)[0] / 2

    saved = safetensors.numpy.load_file("new/folder/model.safetensors")
    assert {name: (x.shape, x.dtype) for name, x in saved.items()} == {
        name: (x.shape, F32) for name, x in TENSORS.items()
    }
    assert all((f64(saved[name]) != f64(x)).any() for name, x in TENSORS.items())
    assert json.loads((model.parent / "new/folder/config.json").read_text()) == CONFIG | {
        "torch_dtype": "float32"
    }


@pytest.mark.long
def test_it_goes_on_from_what_it_saved_and_does_not_save_a_diverged_model(finetune, model):
    first, _ = finetune("--no-autocast", "--steps", "3", "--output", "first")
    assert "a step on" not in first
    second, _ = finetune("--no-autocast", "--model", "first", "--learning-rate", "1e30", "--output", "second")
    assert losses(second)[0] == losses(first)[-1]
    assert "lower --learning-rate 1e+30" in second
    assert not (model.parent / "second").exists()


def save_shards(folder, *shards):
    files = {
        f"model-0000{number}-of-0000{len(shards)}.safetensors": each for number, each in enumerate(shards, 1)
    }
    for file, tensors in files.items():
        safetensors.numpy.save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_stray_file_of_weights_is_not_read(model, is_sharded):
    if is_sharded:
        (model / "model.safetensors").unlink()
        save_shards(model, dict(list(TENSORS.items())[:3]), dict(list(TENSORS.items())[3:]))
    safetensors.numpy.save_file(jax.tree.map(np.zeros_like, TENSORS), model / "model_old.safetensors")
    pretrained = example("pretrained")
    loaded = pretrained.stored_tensors(pretrained.load_params(model, pretrained.load_config(model)))
    np.testing.assert_equal(loaded, jax.tree.map(f64, TENSORS))


def test_it_names_a_missing_shard_and_a_broken_index(finetune, model):
    (model / "model.safetensors").unlink()
    save_shards(model, TENSORS)
    (shard := model / "model-00001-of-00001.safetensors").unlink()
    assert f"can't read {shard}: No such file" in finetune()[0]
    (index := model / "model.safetensors.index.json").write_text("{}")
    assert f"{index} has no 'weight_map'" in finetune()[0]


def test_shards_and_a_stored_copy_of_a_tied_head_load_unchanged(model):
    pretrained, expected = (
        example("pretrained"),
        {name: x for name, x in TENSORS.items() if "lm_head" not in name},
    )
    (model / "model.safetensors").unlink()
    save_shards(model, expected, {"lm_head.weight": TENSORS["model.embed_tokens.weight"]})
    newer = {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 5}}
    (model / "config.json").write_text(json.dumps(CONFIG | newer), encoding="utf-8-sig")
    config = pretrained.load_config(model)
    assert (config.rope_theta, config.head_dim) == (5, 4)
    loaded = pretrained.stored_tensors(pretrained.load_params(model, config))
    np.testing.assert_equal(loaded, jax.tree.map(f64, expected))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--text", str(tmp_path / "text")])
    assert example("finetune_options").parse("").text == TEXT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "can't read 'absent.txt': No such file"),
        (["--text", "my model"], "can't read 'my model': Is a directory"),
        (["--text", "utf-16"], "'utf-16' must be saved as UTF-8 text"),
        (["--text", "unmarked"], "'unmarked' holds NUL characters"),
        (["--text", "empty"], "the text has 0 tokens"),
        (["--length", "21"], "the text has 210 tokens, and --length 21 needs at least 220"),
        (["--steps", "0"], "got '0'"),
        (["--learning-rate", "0,001"], "such as 1e-4; got '0,001'"),
        (["--learning-rate", "nan"], "got 'nan'"),
        (["--model", "./absent"], "got './absent'"),
        (["--model", "text.txt"], "got 'text.txt'"),
        # The hub's client refuses this name before it makes any request.
        pytest.param(
            ["--model", "a b"], "'a b' isn't a folder, and can't be had from", marks=pytest.mark.long
        ),
        (["--output", "my model"], "expected a new or empty folder; got 'my model'"),
        (["--output", "text.txt/folder"], "text.txt isn't a writable folder"),
    ],
)
def test_it_names_a_bad_argument(finetune, tmp_path, arguments, message):
    (tmp_path / "utf-16").write_text(TEXT, encoding="utf-16")
    (tmp_path / "unmarked").write_text("Plain letters decode as UTF-8 too.", encoding="utf-16-le")
    (tmp_path / "empty").touch()
    printed, succeeded = finetune(*arguments)
    assert not succeeded
    assert message in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "supports only model_type='llama'; got 'gpt2'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no 'factor'"),
        ({"rope_scaling": LLAMA_3 | {"high_freq_factor": 1}}, "the low factor under the high"),
        ({"rope_scaling": {"type": "linear"}}, "got 'linear'"),
        ({"intermediate_size": None}, "config.json has no 'intermediate_size'"),
        ({"hidden_size": "8"}, "hidden_size must be a positive int; got '8'"),
        ({"num_hidden_layers": 2}, "has no 'model.layers.1."),
        ({"intermediate_size": 10}, "down_proj.weight has shape (8, 10); got (8, 12)"),
        ({"tie_word_embeddings": True}, "doesn't use, such as lm_head.weight"),
        ({"vocab_size": 4}, "has vocab_size 4, but its tokenizer gave 14"),
    ],
)
def test_it_refuses_a_model_that_it_would_get_wrong(finetune, model, changes, message):
    (model / "config.json").write_text(json.dumps(CONFIG | changes))
    assert message in finetune()[0]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_it_names_a_cut_off_or_missing_file(finetune, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-9])
    assert f"can't read {model / name}" in finetune()[0]
    (model / name).unlink()
    missing = f"{model} has no {name}" if "model" in name else f"can't read {model / name}: No such file"
    assert missing in finetune()[0]


def test_it_names_a_folder_that_it_could_not_save_to(model):
    with pytest.raises(example("pretrained").CheckpointError, match=r"can't write text\.txt: File exists"):
        example("pretrained").save(Path("text.txt"), {}, model)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_slows_its_long_rotations(model, key):
    (model / "config.json").write_text(json.dumps(CONFIG | {key: LLAMA_3}))
    scaling = example("pretrained").load_config(model).rope_scaling
    # Under 2,048 a wavelength stays, and over 8,192 it grows eightfold. At 4,096, a third of it stays.
    frequencies = 2 * np.pi / np.array([100, 2048, 4096, 8192, 50_000])
    np.testing.assert_allclose(
        scaling(frequencies) / frequencies, [1, 1, 1 / 3 + 2 / 3 / 8, 1 / 8, 1 / 8], 1e-5
    )


@pytest.mark.parametrize(
    "options", [[], ["--weights", "int8", "--quantize", "int8"], ["--weights", " NF4"]], ids=str
)
def test_adapters_learn_and_are_saved_merged(finetune, model, options, monkeypatch):
    monkeypatch.setattr(example("pretrained"), "SHARD_BYTES", 1000 if options else 2**31)
    printed, succeeded = finetune("--lora", "4", "--output", "merged", *options)
    assert succeeded, printed
    first, *_, last = losses(printed)
    assert last < 0.8 * first and Path("merged/model.safetensors.index.json").exists() == bool(options)
    assert losses(finetune("--model", "merged", "--steps", "1")[0])[0] == pytest.approx(last, rel=0.02)


def test_options_that_need_each_other(finetune):
    assert "needs adapters" in finetune("--weights", "nf4")[0]
    assert "can't go with --no-autocast" in finetune("--quantize", "fp8", "--no-autocast")[0]
