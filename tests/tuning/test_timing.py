"""The timer that `tune` and the benchmark share. Nothing here depends on a speed."""

import platform

import jax
import jax.numpy as jnp
import pytest

from jaxops.tuning import timing
from tests.support import run_python


def test_each_turn_is_prepared_before_it_is_timed(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_SAMPLE_SECONDS", 0)
    events = []
    contenders = {name: lambda name=name: events.append(name) for name in "ab"}

    def warm_up(contender):
        events.append("warm up")
        contender()

    assert set(timing.interleaved(contenders, 0, 2, warm_up)) == {"a", "b"}
    assert events == ["warm up", "a", "a", "warm up", "b", "b"] * 2


@pytest.mark.parametrize(("backend", "waits"), [("cpu", True), ("gpu", False)])
def test_only_a_cpu_waits_between_programs(monkeypatch, backend, waits):
    results, waited = [jnp.ones(2)], []
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "block_until_ready", lambda value: waited.append(value) or value)
    assert timing.in_order(results) is results and bool(waited) == waits


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is set up")
def test_freed_memory_is_not_faulted_in_again():
    script = """
import resource
from jaxops.tuning.timing import keep_freed_memory

keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    first, second = map(int, run_python("-c", script).stdout.split())
    assert second < first / 10
