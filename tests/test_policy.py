import re

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import jaxops


@pytest.mark.parametrize(
    "name",
    [
        "f32",
        "half",
        "full",
        "c=f16",
        "p=f16,c=bf16",
        "params=float32,compute=bfloat16,output=float32",
        "o=f64",
    ],
)
def test_strings_mean_what_they_do_in_jmp(name):
    ours, theirs = jaxops.get_policy(name), jmp.get_policy(name)
    assert vars(ours) == vars(theirs)
    assert str(ours) == str(theirs)
    assert jaxops.get_policy(theirs) == ours == jaxops.get_policy(str(ours))


@pytest.mark.parametrize("name", ["p = F32, c = bfloat16", "\tC=BF16,\r\n", "compute=bf16, params=fp32"])
def test_case_spaces_and_order_do_not_matter(name):
    assert jaxops.get_policy(name) == jaxops.Policy(jnp.float32, jnp.bfloat16, jnp.bfloat16)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "got ''"),
        ("f8", "got 'f8'"),
        ("x=f32", "got 'x'"),
        ("p=f32 c=f16", "comma-separated role=dtype parts; got 'p=f32 c=f16'"),
        ("p=f32,bf16", "got 'bf16'"),
        ("c=f16,compute=bf16", "sets 'compute' twice"),
    ],
)
def test_bad_strings(name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxops.get_policy(name)


def test_any_spelling_of_a_dtype_gives_the_same_policy():
    policies = {
        jaxops.Policy(dtype, dtype, dtype) for dtype in ("f16", np.float16, jnp.float16, np.dtype("f2"))
    }
    assert len(policies) == 1


@pytest.mark.parametrize("dtype", [jnp.int32, None])
def test_only_floats_make_a_policy(dtype):
    with pytest.raises(TypeError, match=r"compute_dtype must be float16.*got (int32|None)"):
        jaxops.Policy(jnp.float32, dtype, jnp.float32)


def test_casts_change_only_floats():
    policy = jaxops.get_policy("p=f32,c=f16").with_output_dtype(jnp.bfloat16)
    kept = [
        jnp.arange(2),
        jax.random.key(0),
        jnp.ones(1, jnp.float8_e4m3fn),
        np.zeros(1, jax.dtypes.float0),
        1.5,
        "a",
    ]
    casts = {
        "float32": policy.cast_to_param,
        "float16": policy.cast_to_compute,
        "bfloat16": policy.cast_to_output,
    }
    for dtype, cast in casts.items():
        floats, others = cast(([np.ones(1), jnp.ones(1, jnp.bfloat16)], kept))
        assert [leaf.dtype for leaf in floats] == [dtype] * 2
        assert all(after is before for after, before in zip(others, kept, strict=True))


def test_linear_takes_a_policy_its_string_or_jmps():
    x = jnp.ones((1, 1))
    for policy in (jaxops.get_policy("c=f16,o=f32"), "c=f16,o=f32", jmp.get_policy("c=f16,o=f32")):
        assert jaxops.linear(x, x, policy=policy).dtype == jnp.float16


PARAMS = {
    "blocks": [{"LayerNorm": {"scale": np.ones(1, "f2")}, "dense": {"w": np.ones(1), "bias": np.ones(1)}}]
}


@pytest.mark.parametrize(
    ("keep_full", "kept"),
    [
        ("norm", ["scale"]),
        (["norm", r"/bias$"], ["scale", "bias"]),
        (lambda path: path == "blocks/0/dense/w", ["w"]),
    ],
)
def test_path_filters_keep_parameters_in_float32(keep_full, kept):
    for cast in (jaxops.get_policy("f16").cast_to_param, jaxops.cast_to_half):
        dtypes = {
            path[-1].key: leaf.dtype
            for path, leaf in jax.tree.leaves_with_path(cast(PARAMS, keep_full=keep_full))
        }
        assert dtypes == {name: "float32" if name in kept else "float16" for name in ("scale", "w", "bias")}


@pytest.mark.parametrize(
    ("keep_full", "message"), [("nrom", "'nrom' matches no float array"), ("*", "got '*'"), (3, "got 3")]
)
def test_bad_path_filters(keep_full, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxops.cast_to_half(PARAMS, keep_full=keep_full)
