"""What one gradient of a model costs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from bench.h100 import card, roofline
from bench.h100.models import Loss, Model
from jaxops.tuning.timing import interleaved


@dataclasses.dataclass(frozen=True)
class Figures:
    """For each card."""

    cost: roofline.Cost
    temporary: int


def compiled(model: Model, loss: Loss, devices: Sequence[Any], is_attached: bool = False) -> Any:
    mesh = Mesh(np.reshape(np.array(devices), model.cards), ("data", "model"))
    shardings = jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, model.spec_of(*leaf)), model.params)
    step = jax.jit(
        jax.value_and_grad(loss),
        in_shardings=(shardings, NamedSharding(mesh, P("data"))),
        out_shardings=(None, shardings),
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = step.trace(model.params, model.batch)
        if is_attached:
            return traced.lower().compile()
        return traced.lower(lowering_platforms=("cuda",)).compile(card.OPTIONS)


def _figures(program: Any) -> Figures:
    return Figures(roofline.Program(program.as_text()).cost(), program.memory_analysis().temp_size_in_bytes)


def estimated(model: Model) -> dict[str, Figures]:
    devices = card.devices(math.prod(model.cards))
    with card.with_cudnn():
        return {name: _figures(compiled(model, loss, devices)) for name, loss in model.variants().items()}


def _random_inputs(model: Model) -> Any:
    """A twentieth of the tokens are 0, which pads a batch or ends a document."""

    def like(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        key = jax.random.key(leaf.size)
        if leaf.dtype != jnp.int32:
            return 0.02 * jax.random.normal(key, leaf.shape)
        return jax.random.randint(key, leaf.shape, -1000, 19000).clip(0)

    return jax.tree.map(like, (model.params, model.batch))


def timed(model: Model, seconds: float) -> dict[str, Figures]:
    """On the cards that are attached."""
    devices = jax.devices()[: math.prod(model.cards)]
    programs = {
        name: compiled(model, loss, devices, is_attached=True) for name, loss in model.variants().items()
    }
    inputs = jax.device_put(_random_inputs(model), next(iter(programs.values())).input_shardings[0])
    runs = {
        name: lambda program=program: jax.block_until_ready(program(*inputs))
        for name, program in programs.items()
    }
    for name, run in runs.items():
        if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(run())):
            raise FloatingPointError(f"the loss or a gradient of {name} isn't finite")
    times = interleaved(runs, seconds)
    figures = {name: _figures(program) for name, program in programs.items()}
    return {
        name: Figures(dataclasses.replace(each.cost, seconds=times[name].median), each.temporary)
        for name, each in figures.items()
    }
