"""jaxops.autocast leaves modules as a plain call does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops.testing import assert_within_ulps
from tests.constants import F32
from tests.support import assert_tracks_float32, normal, product_dtypes

X = normal(0, (16, 4), F32) + 1
half = functools.partial(jaxops.autocast, policy="c=bf16")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.theirs, self.ours = nnx.Dropout(0.25, rngs=rngs), jaxops.nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.ours(self.theirs(self.norm(self.linear(x))))


class Counter(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(jnp.zeros(()))

    def __call__(self, amount=1.0):
        self.total[...] += amount


def loss(model, x):
    return (model(x) * x).mean()


def scanned(fn):
    return lambda model, x: nnx.scan(lambda model, x: (model, fn(model, x)))(model, jnp.stack([x, 2 * x]))[1]


TRANSFORMS = {
    "eager": lambda cast: cast(Model.__call__),
    "jit of grad": lambda cast: nnx.jit(nnx.value_and_grad(cast(loss))),
    "fused": lambda cast: nnx.jit(nnx.value_and_grad(cast(loss, fuse=True))),
    "around jit": lambda cast: cast(nnx.jit(loss)),
    "around grad": lambda cast: nnx.jit(cast(nnx.value_and_grad(loss))),
    "scan": lambda cast: nnx.jit(scanned(cast(loss))),
}


@pytest.mark.long
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_keys_and_statistics_move_as_without_it(transform):
    ours, plain = Model(), Model()
    step, plain_step = transform(half), transform(lambda fn, **_: fn)
    for _ in range(2):
        assert_tracks_float32(
            [step(ours, X), nnx.state(ours, nnx.BatchStat)],
            [plain_step(plain, X), nnx.state(plain, nnx.BatchStat)],
        )
    exact = nnx.Any(nnx.Param, nnx.RngState)
    assert_within_ulps(nnx.state(ours, exact), nnx.state(plain, exact), 0)
    assert ours.ours.rngs.count[...] >= 2


@pytest.mark.long
def test_its_products_are_in_half_precision():
    with jaxops.config(implementation="xla"):
        assert product_dtypes(half(loss), Model(), X) == ["bf16"] * 2
        assert product_dtypes(half(loss, full=["matmul"]), Model(), X) == ["f32"] * 2


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_running_mean_keeps_float32_and_parameters_are_untouched(level):
    norm = nnx.BatchNorm(1, momentum=0.999, rngs=nnx.Rngs(0))
    norm.mean[...], scale = jnp.ones(1), norm.scale.get_value()
    half(norm, level=level)(jnp.full((2, 1), 2.0))
    np.testing.assert_allclose(norm.mean[...], 1.001, rtol=1e-5)  # bfloat16 would stay at 1.
    assert norm.scale.get_value() is scale


@pytest.mark.parametrize("policy", ["c=bf16", "f32"])
@pytest.mark.parametrize(
    "call",
    [
        lambda cast, counter: cast(counter)(),
        lambda cast, counter: cast(counter.__call__)(),
        lambda cast, counter: cast(functools.partial(counter, amount=1.0))(),
        lambda cast, counter: cast(functools.partial(Counter.__call__, counter))(),
        lambda cast, counter: cast(lambda *, models: models["a"][0]())(models={"a": [counter], "b": "text"}),
        lambda cast, counter: cast(lambda a, b: (a(0.25), b(0.75)))(counter, counter),
        lambda cast, counter: cast(lambda total: total.set_value(total[...] + 1))(counter.total),
    ],
)
def test_it_finds_the_module_wherever_it_is_passed(call, policy):
    counter = Counter()
    call(functools.partial(jaxops.autocast, policy=policy), counter)
    assert counter.total[...] == 1


@pytest.mark.parametrize("mode", [lambda: nnx.var_defaults(ref=True), lambda: nnx.set_graph_mode(False)])
def test_it_works_in_flaxs_other_modes(mode):
    with mode():
        counter = Counter()
        half(counter)()
        nnx.jit(half(Counter.__call__))(counter, 2.0)
    assert counter.total[...] == 3


def test_rngs_passed_to_the_call_advance():
    rngs, draw = nnx.Rngs(0), half(lambda rngs: jax.random.key_data(rngs()))
    plain = nnx.Rngs(0)
    assert_within_ulps([draw(rngs), draw(rngs)], [jax.random.key_data(plain()) for _ in range(2)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_attributes_may_be_added_changed_and_removed():
    def change(counter, x):
        counter.sow(nnx.Intermediate, "seen", 2 * x)
        counter.mode, counter.array = counter.mode + "!", nnx.data(x + 1)
        vars(counter).pop("total", None)

    counter = Counter()
    counter.mode = "train"
    for x in jnp.arange(2.0):
        half(change)(counter, x)
    assert counter.mode == "train!!"
    assert nnx.to_pure_dict(nnx.state(counter)) == {"seen": (0, 2), "array": 2}


def test_a_module_of_an_outer_trace_can_be_read_but_not_changed():
    frozen, counter = nnx.Linear(4, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)), Counter()
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: half(frozen)(x).sum()))(X), np.ones(X.shape))
    for call in (jax.jit(lambda: half(counter)()), half(lambda: counter())):
        with pytest.raises(Exception, match="trace level"):
            call()
    assert counter.total[...] == 0


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="got 3"):
        half(3)
    with pytest.raises(ValueError, match="got 'O3'"):
        half(loss, level="O3")


def test_it_carries_statistics_and_keys_as_a_decorator():
    ours, plain = Model(), Model()
    nnx.jit(nnx.grad(jaxops.autocast("c=bf16")(loss)))(ours, X)
    loss(plain, X)
    assert_tracks_float32([nnx.state(ours, nnx.BatchStat)], [nnx.state(plain, nnx.BatchStat)])
    assert_within_ulps(nnx.state(ours, nnx.RngState), nnx.state(plain, nnx.RngState), 0)


def test_state_of_an_outer_trace_may_change_if_the_function_returns_it():
    graphdef, state = nnx.split(Counter())

    def count(amount, state, keeps):
        nnx.merge(graphdef, state)(amount)
        return amount, state if keeps else None

    step = jax.grad(jaxops.autocast(count, "c=bf16"), has_aux=True)
    assert step(2.0, state, True)[1]["total"][...] == 2
    with pytest.raises(Exception, match="trace level"):
        step(2.0, state, False)


def test_changing_a_module_that_is_closed_over_says_what_to_do():
    counter = Counter()
    with pytest.raises(Exception, match=r"jaxops\.autocast can change a module that is an argument"):
        jaxops.autocast(lambda: counter(), "c=bf16")()


def test_what_a_partial_holds_beside_modules_stays_static():
    def count(counter, times, *, func, amount):
        for _ in range(times[0]):
            func(counter, amount)

    counter = Counter()
    partial = functools.partial(count, counter, np.array([3]), func=Counter.__call__, amount=1.0)
    jaxops.autocast(partial, "c=bf16")(amount=2.0)
    assert counter.total[...] == 6
