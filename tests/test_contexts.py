"""`config` and `full_precision`, as contexts and as decorators."""

import pickle

import cloudpickle
import jax.numpy as jnp
import pytest

import jaxops

X = jnp.array([[1.0, 16]])


def round_trip(fn):
    return pickle.loads(cloudpickle.dumps(fn))


def test_a_function_in_full_precision_can_be_pickled():
    product = round_trip(jaxops.full_precision()(lambda x: x @ x.T))
    assert round_trip(jaxops.autocast(product, "c=bf16"))(X).item() == 257


def test_a_configured_function_can_be_pickled():
    layer = round_trip(jaxops.config(implementation="xla")(lambda x: jaxops.linear(x, x.T)))
    with jaxops.config(implementation="ffi"):
        assert jaxops.explain(layer)(X).kernels[0].implementation == "xla"


def test_a_context_is_left_when_its_body_raises():
    with pytest.raises(ZeroDivisionError), jaxops.config(implementation="xla"):
        raise ZeroDivisionError
    assert jaxops.explain(jaxops.linear)(X, X.T).kernels[0].implementation == "ffi"
