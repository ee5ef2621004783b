"""The whole-step benchmark, on small models. No test here depends on how long anything takes."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from bench import breakdown, models, plot, steps


@pytest.mark.long
def test_a_model_is_checked_timed_accounted_for_and_drawn(tmp_path):
    model = models.llama_model(1, 1, 64)
    record = steps.measure(model, seconds=0, rounds=1)
    ours, *plain = record["variants"].values()
    assert len(plain) == 2 and all(0 < variant["differs_by"] < 0.05 for variant in plain)
    assert all(ours["temporary_bytes"] < variant["temporary_bytes"] for variant in plain)

    # Six operations for each weight and token, and causal attention's half of twelve for each score.
    weights = sum(leaf.size for leaf in jax.tree.leaves(model.params) if leaf.ndim == 2)
    products = 6 * 64 * weights + 6 * 64**2 * 576
    assert products < record["flops"] < 1.01 * products  # The rest is elementwise.

    shares = record["breakdown"]
    assert {"linear", "attention", "cross_entropy"} <= set(shares)
    assert sum(shares.values()) - shares["idle"] == pytest.approx(1)

    plot.steps({"jax": "1.0", "hardware": "a CPU", "models": {"small": record}}, tmp_path / "steps.svg")
    assert model.name in (tmp_path / "steps.svg").read_text()


def test_a_step_with_another_gradient_is_not_timed(monkeypatch):
    def loss(params, x):
        return jnp.square(x @ params).mean()

    def with_half_the_gradient(params, x):
        return loss((params + jax.lax.stop_gradient(params)) / 2, x)

    model = models.Model("square", loss, jnp.ones((8, 8)), jnp.ones((4, 8)))
    monkeypatch.setattr(jaxops, "autocast", lambda *_, **__: with_half_the_gradient)
    with pytest.raises(SystemExit, match=r"square: the gradient of 'plain JAX, .* by 1.0e\+00"):
        steps.measure(model, seconds=0, rounds=1)


@pytest.mark.parametrize(
    ("instruction", "target", "kind"),
    [
        ("ffi_call.3", "rms_norm_backward", "rms_norm"),
        ("ynn_fusion.2", "", "XLA: matmuls and large sums"),
        ("copy_bitcast_fusion", "", "XLA: copies and transposes"),
        ("add_multiply_fusion", "", "XLA: elementwise"),
    ],
)
def test_kinds_of_instruction(instruction, target, kind):
    assert breakdown._kind(instruction, target) == kind


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:this device has no unit")
def test_the_benchmarks_of_8_bits_run(capsys):
    from bench import curves, eight_bits

    eight_bits.time_layer(64, 64, 64, 0, {"int8": 1e12})
    eight_bits.time_step("tiny", curves.CONFIG, 256, 0)
    assert "of its peak" in capsys.readouterr().out
    first, last = curves.curves("int8", steps=2, seeds=1)[0]
    assert last < first
