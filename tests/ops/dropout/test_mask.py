"""The mask: its generator, its layout and its statistics."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.base.settings import current_settings
from jaxops.dispatch import kernel_call
from jaxops.ops.dropout import mask, oracle
from jaxops.ops.dropout.stages import Drop

KEY = jax.random.key(7)


# Random123's known answers for threefry2x32 with 20 rounds: counter, key, result.
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_known_answers(counter, key, answer):
    assert oracle.threefry(key, counter) == answer
    assert (
        tuple(map(int, mask.threefry(*(tuple(jnp.array(words, np.uint32)) for words in (key, counter)))))
        == answer
    )


@pytest.mark.parametrize(
    ("key", "digest"),
    [
        (np.array([0x12345678, 0x9ABCDEF0], np.uint32), "a5b8974e291b1e1b"),
        (np.array([1, 2, 3, 4], np.uint32), "eaf15299593cb1c8"),
    ],
)
def test_the_mask_for_a_key_never_changes(implementation, key, digest):
    """Users' runs are reproducible only while this holds. Never update these digests."""
    shape = (3, 5, 700)
    words = key if len(key) == 2 else oracle.threefry(key[:2], key[2:])
    dropped = jaxops.dropout(jnp.ones(shape), 0.3, key=key, implementation=implementation)
    for keep in (oracle.mask(words, shape, 0.3), jaxops.dropout_mask(key, shape, 0.3), dropped != 0):
        assert hashlib.sha256(np.packbits(keep)).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    "origin", [(2**31 + 5, 1), (2**32 - 2, 127), (2**31 - 1, 2**31 - 100), (2**32 - 2, 2**32 - 300)]
)
def test_blocks_far_into_a_mask(implementation, origin):
    stage = Drop(mask_shape=(2**32, 2**32), result_dtypes=(("out", np.dtype("float32")),))
    words = {"key": (3, 4), "threshold": 2**15, "origin": origin}
    operands = {name: jnp.asarray(np.array(value, np.uint32)) for name, value in words.items()}
    operands |= {"x": jnp.ones((2, 300)), "scale": jnp.ones(())}
    out = kernel_call.run(current_settings(implementation), stage, operands)["out"]
    rows, columns = origin[0] + np.arange(2), origin[1] + np.arange(300)
    np.testing.assert_array_equal(out == 1, oracle.keep((3, 4), rows[:, None], columns, 0.5))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_and_legacy_keys_agree_and_seeds_differ(impl):
    def keep(make, seed):
        return np.asarray(jaxops.dropout_mask(make(seed, impl=impl), (4096,), 0.5))

    np.testing.assert_array_equal(keep(jax.random.key, 1), keep(jax.random.PRNGKey, 1))
    assert 0.45 < (keep(jax.random.key, 1) == keep(jax.random.key, 2)).mean() < 0.55


@pytest.mark.parametrize("rate", [2**-16, 0.001, 0.1, 0.5, 0.999])
def test_the_share_dropped(rate):
    size = 2**22
    dropped = 1 - np.asarray(jaxops.dropout_mask(KEY, (size // 1024, 1024), rate)).mean()
    assert abs(dropped - rate) < 4 * (rate * (1 - rate) / size) ** 0.5 + 2**-17


def test_neighbours_and_elements_that_share_a_hash_are_independent():
    signs = 2.0 * np.asarray(jaxops.dropout_mask(KEY, (1024, 1024), 0.5)) - 1
    for axis, shift in [(0, 1), (1, 1), (1, 32), (1, 64), (1, 96), (1, 128)]:
        assert abs((signs * np.roll(signs, shift, axis)).mean()) < 4 / 1024


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"no negative sizes; got \(2, -1\)"):
        jaxops.dropout_mask(KEY, (2, -1), 0.5)
    with pytest.raises(TypeError, match=r"sequence of integers.*got \(2.5,\)"):
        jaxops.dropout_mask(KEY, (2.5,), 0.5)
    with pytest.raises(ValueError, match=r"at most 2\*\*32 rows"):
        jaxops.dropout_mask(KEY, (2**20, 2**20, 2), 0.5)
