"""examples/train_lm.py, run as its users run it."""

import functools
import ipaddress
import re
import socket

import numpy as np
import pytest

from tests.support import ROOT, run_python


@functools.cache
def demo(*arguments):
    result = run_python("examples/train_lm.py", *map(str, arguments))
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses(printed):
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", printed)]


@pytest.mark.long
def test_it_shows_what_one_line_fuses_and_saves_and_learns_a_file(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_bytes("Ünïcode, and Windows line ends.\r\n".encode() * 40)
    printed = demo("--steps", 12, "--text", text)
    assert losses(printed)[-1] < losses(printed)[0] / 2
    assert "fuse=True" in printed and "jaxops" not in (ROOT / "examples/transformer.py").read_text()
    for op in ("linear", "gated_mlp", "dot_product_attention", "rms_norm", "linear_cross_entropy"):
        assert re.search(rf"fused into {op}\b.*: \d+ a step", printed)
    assert "on xla" not in printed
    memory = dict(re.findall(r"(?m)^(jaxops|plain JAX, \w+) +[\d.]+ ms +[\d.]+x +([\d.]+) MiB", printed))
    assert list(memory) == ["jaxops", "plain JAX, float32", "plain JAX, bfloat16"]
    assert min(memory, key=lambda name: float(memory[name])) == "jaxops"


@pytest.mark.long
def test_it_recovers_from_an_overflow_and_resumes_bit_for_bit(tmp_path):
    options = (
        "--steps",
        12,
        "--policy",
        "P=F16, C=F16",
        "--inject-overflow",
        3,
        "--no-timing",
        "--checkpoint",
    )
    whole = demo(*options, tmp_path / "whole")
    assert re.search(r"step +12: .*loss scale 32768, 1 skipped", whole)
    assert losses(whole)[-1] < losses(whole)[2] < losses(whole)[0]

    demo(*options, tmp_path / "halves", "--stop-after", 5)
    assert "resuming after step 5" in demo(*options, tmp_path / "halves")
    np.testing.assert_equal(dict(np.load(tmp_path / "halves")), dict(np.load(tmp_path / "whole")))


@pytest.mark.long
def test_two_processes_match_one():
    # Gloo listens on the address of the machine's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this machine's name isn't a loopback address")
    options = ("--steps", 6, "--no-timing")
    printed = demo(*options, "--devices", 4, "--processes", 2)
    assert "4 device(s)" in printed
    assert "linear_backward: 12 a step on ffi" in printed
    np.testing.assert_allclose(losses(printed), losses(demo(*options)), rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "can't read 'absent.txt': No such file"),
        (["--text", ".clang-format"], "at least 650 are needed"),
        (["--policy", "c=int8"], "got 'int8'"),
        (["--devices", "3"], "must divide the batch of 32; got 3"),
        (["--checkpoint", "README.md"], "README.md isn't a checkpoint of this model"),
    ],
)
def test_it_names_what_is_wrong(arguments, message):
    result = run_python("examples/train_lm.py", *arguments)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [("--policy", "c=bf16"), ("--policy", "c=f16"), ("--policy", "c=f16", "--inject-overflow", 100)],
    ids=str,
)
def test_half_precision_ends_within_2_percent_of_float32(options):
    assert losses(demo(*options, "--no-timing"))[-1] == pytest.approx(
        losses(demo("--policy", "f32", "--no-timing"))[-1], rel=0.02
    )
