"""The walker and the table of calls, on a program with each kind of call."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxops.ir import jaxprs
from jaxops.ir.calls import Call, alternatives, call_kind, carry_of, first_body_operand, trips
from jaxops.ir.walk import contains, fold, rewrite, walk

X = jnp.ones(3)


def scanned(fn, length):
    return lambda x: lax.scan(lambda carry, _: (fn(carry), None), x, length=length)[0]


def with_jvp(fn):
    ruled = jax.custom_jvp(fn)
    ruled.defjvps(lambda tangent, *_: tangent)
    return ruled


def with_vjp(fn):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda x: (fn(x), None), lambda _, cotangent: (cotangent,))
    return ruled


def sine(x):
    return lax.sin(x)


WRAPPED = {
    Call.JIT: jax.jit(sine),
    Call.CHECKPOINT: jax.checkpoint(sine),
    Call.CUSTOM_JVP: with_jvp(sine),
    Call.CUSTOM_VJP: with_vjp(sine),
    Call.SHARD_MAP: jax.shard_map(
        sine, mesh=jax.sharding.AbstractMesh((1,), ("x",)), in_specs=jax.P(), out_specs=jax.P()
    ),
    Call.SCAN: scanned(sine, 5),
    Call.WHILE: lambda x: lax.while_loop(lambda y: y[0] > 0.5, sine, x),
    Call.COND: lambda x: lax.switch(x[0].astype(int), [lax.cos, sine], x),
}


def is_sine(eqn):
    return eqn.primitive is lax.sin_p


def sines(jaxpr, **options):
    return [visit for visit in walk(jaxpr, **options) if is_sine(visit.eqn)]


@pytest.mark.parametrize("kind", WRAPPED, ids=str)
def test_each_kind_of_call_is_known_and_entered(kind):
    jaxpr = jax.make_jaxpr(WRAPPED[kind])(X)
    (visit,) = sines(jaxpr)
    (call,) = visit.callers
    assert call_kind(call) is kind and not call_kind(visit.eqn)
    assert visit.eqn in alternatives(call)[-1].eqns
    assert visit.repeats == (5 if kind is Call.SCAN else 1)
    assert contains(jaxpr, is_sine) and not contains(jaxpr, is_sine, enters=lambda eqn: False)
    assert not sines(jaxpr, enters=lambda eqn: False)


def test_a_loops_carry_comes_after_its_constants():
    def loops(x, limit, step):
        x = lax.scan(lambda carry, each: (carry + step * each, None), x, jnp.ones((2, 3)))[0]
        return lax.while_loop(lambda y: y[0] < limit, lambda y: y + step * step[0], x)

    scan, loop = (eqn for eqn in jax.make_jaxpr(loops)(X, 9.0, X).eqns if call_kind(eqn))
    assert (first_body_operand(scan), carry_of(scan)) == (0, range(1, 2))
    assert (first_body_operand(loop), carry_of(loop)) == (1, range(1, 2))


def test_trips_multiply_and_scopes_add_up():
    inner = jax.named_scope("inner")(scanned(jax.named_scope("step")(sine), 3))
    (visit,) = sines(jax.make_jaxpr(jax.named_scope("outer")(scanned(jax.jit(inner), 4)))(X))
    assert (visit.repeats, visit.scopes) == (12, ("outer", "inner", "step"))


def test_how_a_scatter_combines_is_no_body():
    jaxpr = jax.make_jaxpr(lambda x: x.at[0].mul(2.0))(X)
    assert not contains(jaxpr, lambda eqn: eqn.primitive is lax.mul_p)


def test_a_fold_reads_a_shared_function_once_and_counts_each_call():
    fn, read = sine, []
    for _ in range(30):
        fn = jax.jit(lambda x, fn=fn: fn(fn(x)))

    def count(eqn, inner):
        read.append(eqn)
        return is_sine(eqn) + trips(eqn) * sum(inner)

    assert fold(jax.make_jaxpr(scanned(fn, 3))(X), count, sum) == 3 * 2**30
    assert len(read) < 100


def test_a_rewrite_reaches_inside_and_shares_what_it_leaves():
    jaxpr = jax.make_jaxpr(lambda x: scanned(sine, 2)(x) + jax.jit(lambda y: y * y)(x))(X)
    changed = rewrite(jaxpr, lambda visit, eqn: eqn.replace(primitive=lax.cos_p) if is_sine(eqn) else eqn)
    assert [new is old for new, old in zip(changed.eqns, jaxpr.eqns, strict=True)] == [False, True, True]
    assert jnp.allclose(jaxprs.evaluate(changed, [X], jaxprs.bind)[0], jnp.cos(jnp.cos(X)) + 1)
