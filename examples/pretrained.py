"""Loads and saves llama.py's model as Transformers stores it: config.json, tokenizer.json and safetensors."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import safetensors.numpy
import tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARD_BYTES = 2**31
_SETTINGS_FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Other values load without complaint into llama.py, which would then compute something else.
_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}
# Transformers' own, for settings that a config.json leaves out.
_DEFAULTS: dict[str, Any] = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}


class CheckpointError(Exception):
    """The model can't be found, read, run or saved."""


@contextlib.contextmanager
def _errors_name(path: Path, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path} has no {error}") from None
    except Exception as error:  # Tokenizers raises nothing narrower.
        raise CheckpointError(f"can't {verb} {path}: {getattr(error, 'strerror', None) or error}") from None


def _weight_files(folder: Path) -> dict[Path, set[str] | None]:
    """As in Transformers: the single file, or else the index's shards with the tensors that each holds."""
    if (folder / _WEIGHTS).exists():
        return {folder / _WEIGHTS: None}
    if not (folder / _INDEX).exists():
        raise CheckpointError(f"{folder} has no {_WEIGHTS}, nor a {_INDEX} that lists its shards")
    with _errors_name(folder / _INDEX):
        files: dict[Path, Any] = {}
        for tensor, file in json.loads((folder / _INDEX).read_bytes())["weight_map"].items():
            files.setdefault(folder / file, set()).add(tensor)
        return files


def locate(model: str) -> Path:
    """The folder of this name, or else the one to which the hub's model of this name is downloaded."""
    model = model.strip()
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if not model or folder.exists() or model.startswith((".", "/", "~")):
        raise CheckpointError(f"expected a model's folder, or its name on the hub; got {model!r}")
    try:
        folder = Path(
            huggingface_hub.snapshot_download(model, allow_patterns=[*_SETTINGS_FILES, _INDEX, _WEIGHTS])
        )
        if shards := [str(file.relative_to(folder)) for file in _weight_files(folder) if not file.exists()]:
            huggingface_hub.snapshot_download(model, revision=folder.name, allow_patterns=shards)
        return folder
    except Exception as error:  # Each version of the client raises its own HTTP library's errors.
        raise CheckpointError(f"{model!r} isn't a folder, and can't be had from the hub: {error}") from None


def _rope_scaling(rope: dict[str, Any]) -> llama.RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"llama.py supports only rope_type='default' or 'llama3'; got {kind!r}")
    if kind == "default":
        return None
    values = {field.name: rope[field.name] for field in dataclasses.fields(llama.RopeScaling)}
    are_positive = all(isinstance(value, int | float) and value > 0 for value in values.values())
    if not (are_positive and values["low_freq_factor"] < values["high_freq_factor"]):
        raise ValueError(
            f"RoPE scaling needs positive numbers, and the low factor under the high; got {values}"
        )
    return llama.RopeScaling(**values)


def load_config(folder: Path) -> llama.Config:
    with _errors_name(folder / "config.json"):
        stored = json.loads((folder / "config.json").read_bytes())
        # Transformers 5 moved rope_theta into rope_parameters.
        rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
        stored |= rope
        for name, supported in _SUPPORTED.items():
            if stored.get(name, supported) != supported:
                raise ValueError(f"llama.py supports only {name}={supported!r}; got {stored[name]!r}")
        settings = _DEFAULTS | {name: value for name, value in stored.items() if value is not None}
        kinds: dict[str, Any] = {
            field.name: type(field.default)
            for field in dataclasses.fields(llama.Config)
            if field.default is not None
        }
        for name, kind in kinds.items():
            value: Any = settings.get(name)
            if name in settings and not (isinstance(value, kind | int) and (kind is bool or value > 0)):
                wanted = "true or false" if kind is bool else f"a positive {kind.__name__}"
                raise ValueError(f"{name} must be {wanted}; got {value!r}")
        settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
        settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
        return llama.Config(*(settings[name] for name in kinds), _rope_scaling(rope))  # type: ignore[call-arg]


def tokenize(folder: Path, config: llama.Config, text: str) -> np.ndarray:
    with _errors_name(folder / "tokenizer.json"):
        # A stored maximum length would drop the rest of the text.
        stored = json.loads((folder / "tokenizer.json").read_bytes()) | {"truncation": None, "padding": None}
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
        if hasattr(tokenizer, "compile"):  # From Tokenizers 1.0.
            tokenizer = tokenizer.compile()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if (last := tokens.max(initial=0)) >= config.vocab_size:
        raise CheckpointError(f"{folder} has vocab_size {config.vocab_size}, but its tokenizer gave {last}")
    return tokens


def _stored_name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return f"{name}.weight" if name == "lm_head" else f"model.{name}.weight"


def _is_transposed(name: str) -> bool:
    """PyTorch's layers are [outputs, inputs]."""
    return "embed_tokens" not in name


def _in_float32(name: str, tensor: np.ndarray) -> Any:
    return jnp.asarray(tensor.astype(np.float32))


def load_params(
    folder: Path, config: llama.Config, convert: Callable[[str, np.ndarray], Any] = _in_float32
) -> llama.Params:
    """Reads one tensor at a time, and keeps what `convert` makes of its name and its values."""
    files: dict[str, Path] = {}
    for file, names in _weight_files(folder).items():
        with _errors_name(file), safetensors.safe_open(file, "np") as stored:
            files |= dict.fromkeys(names or stored.keys(), file)

    def read(name: str) -> np.ndarray:
        with _errors_name(files[name]), safetensors.safe_open(files[name], "np") as stored:
            return stored.get_tensor(name)

    twins = "lm_head.weight", "model.embed_tokens.weight"
    if (
        config.tie_word_embeddings
        and files.keys() >= set(twins)
        and np.array_equal(read(twins[0]), read(twins[1]))
    ):
        del files[twins[0]]

    def load(path: Any, like: jax.ShapeDtypeStruct) -> Any:
        name = _stored_name(path)
        if name not in files:
            raise CheckpointError(f"{folder} has no {name!r}")
        tensor, shape = read(name), like.shape[::-1] if _is_transposed(name) else like.shape
        with _errors_name(folder):
            if tensor.shape != shape:
                raise ValueError(f"by config.json, {name} has shape {shape}; got {tensor.shape}")
            del files[name]
            return convert(name, tensor.T if _is_transposed(name) else tensor)

    params = jax.tree.map_with_path(load, jax.eval_shape(lambda: llama.init(config, jax.random.key(0))))
    # Old checkpoints also store the rotary frequencies.
    if unused := [name for name in sorted(files) if "rotary_emb" not in name]:
        raise CheckpointError(f"{folder} has tensors that its config.json doesn't use, such as {unused[0]}")
    return params


def _tensors(params: llama.Params, convert: Callable[[Any], Any]) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(params):
        name, tensor = _stored_name(path), np.asarray(convert(leaf))
        yield name, np.ascontiguousarray(tensor.T if _is_transposed(name) else tensor)


def stored_tensors(params: llama.Params) -> dict[str, np.ndarray]:
    """The parameters, or their gradients, in PyTorch's names and layout."""
    return dict(_tensors(params, np.asarray))


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def save(
    folder: Path, params: llama.Params, original: Path, convert: Callable[[Any], Any] = np.asarray
) -> None:
    """Writes `params`, with the configuration and tokenizer of the model that they were loaded from.

    `convert` makes an array of each leaf. Only one file's worth of those exists at a time.
    """
    with _errors_name(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in _SETTINGS_FILES:
            for file in original.glob(pattern):
                shutil.copyfile(file, folder / file.name)
        # Transformers loads in the dtype named here, and bfloat16 would round small updates away.
        config = json.loads((original / "config.json").read_bytes())
        config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        files, size = dict[str, str](), 0
        for number, shard in enumerate(_shards(_tensors(params, convert)), 1):
            written = f"model-{number:05}.safetensors"
            safetensors.numpy.save_file(shard, folder / written, {"format": "pt"})
            files, size = files | dict.fromkeys(shard, written), size + sum(x.nbytes for x in shard.values())
        if number == 1:
            (folder / written).rename(folder / _WEIGHTS)
        else:
            (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}))
