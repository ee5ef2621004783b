"""The XLA kernels, which hold the logits of one block of tokens at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.backends.shards import MeshAxes
from jaxops.backends.stage import Arrays
from jaxops.dispatch.sharding import zeros_for
from jaxops.ops.cross_entropy.formulas import COEFFICIENTS, PARAMETERS, STATISTICS, Head, on_whole_arrays
from jaxops.ops.cross_entropy.sharding import on_part_of_vocabulary

# A small vocabulary gets more tokens to a block, which would otherwise cost less than a turn of the loop.
_FEWEST_LOGITS = 1 << 20
_MOST_UNROLLED = 16
_ALIGNMENT = 8  # Of the matrices that XLA gives to cuBLAS.


def _split(head: Head, operands: Arrays, results: Collection[str]) -> tuple[Arrays, Arrays]:
    """The parameters, and the tokens' arrays. A token that counts for nothing is no longer wanted."""
    parameters = {name: operand for name, operand in operands.items() if name in PARAMETERS}
    tokens = {name: operand for name, operand in operands.items() if name not in PARAMETERS}
    is_wanted = tokens.get("is_wanted", jnp.ones(tokens["labels"].shape, bool))
    if not any(name in STATISTICS for name in results):
        is_wanted &= jnp.stack([tokens[name] != 0 for name in COEFFICIENTS if name in tokens]).any(0)
    parameters["w"] = parameters["w"].astype(head.layer.compute_dtype)
    return parameters, tokens | {"is_wanted": is_wanted}


def _rows(head: Head, w: Array, least: int) -> int:
    vocab_size = head.vocab_size(w)
    return max(least, _FEWEST_LOGITS // vocab_size) if isinstance(vocab_size, int) else least


def _zeros(head: Head, operands: Arrays, results: Collection[str]) -> Arrays:
    return zeros_for(lambda arrays: on_whole_arrays(head, arrays, results), operands)


def in_blocks(head: Head, operands: Arrays, results: Collection[str], least_rows: int) -> Arrays:
    """The tokens that are wanted go first, and the loop ends with the last of them."""
    parameters, tokens = _split(head, operands, results)
    shape, rows = tokens["labels"].shape, _rows(head, parameters["w"], least_rows)
    count = math.prod(shape)
    if isinstance(count, int):
        if count <= rows:
            return on_whole_arrays(head, parameters | tokens, results)
        rows = 128 * math.ceil(count / math.ceil(count / rows) / 128)  # So that the last block is full too.
    tokens = {name: each.reshape(count, *each.shape[len(shape) :]) for name, each in tokens.items()}
    order = jnp.pad(jnp.argsort(~tokens["is_wanted"], stable=True).astype(np.int32), (0, rows))
    wanted = tokens["is_wanted"].sum(dtype=np.int32)

    def step(state: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
        first, totals = state
        is_token = first + jnp.arange(rows, dtype=np.int32) < wanted
        at = jnp.where(is_token, lax.dynamic_slice_in_dim(order, first, rows), jnp.asarray(count, np.int32))
        block = {name: each.at[at].get(mode="clip") for name, each in tokens.items()}
        found = on_whole_arrays(head, parameters | block | {"is_wanted": is_token}, results)
        return first + rows, {
            name: totals[name] + each if name in PARAMETERS else totals[name].at[at].set(each, mode="drop")
            for name, each in found.items()
        }

    start = jnp.zeros_like(wanted), _zeros(head, parameters | tokens, results)
    totals = lax.while_loop(lambda state: state[0] < wanted, step, start)[1]
    return {
        name: each if name in PARAMETERS else each.reshape(*shape, *each.shape[1:])
        for name, each in totals.items()
    }


def aligned(kernel: Callable[[Head, Arrays], Arrays], head: Head, operands: Arrays) -> Arrays:
    """Pads the vocabulary once. XLA would pad `w` and its gradient for every block."""
    vocab_size = head.vocab_size(operands["w"])
    if not isinstance(vocab_size, int) or not (padding := -vocab_size % _ALIGNMENT):
        return kernel(head, operands)

    def resized(arrays: Arrays, change: int) -> Arrays:
        def resize(array: Array) -> Array:
            axis = 0 if head.layer.transpose_w else array.ndim - 1
            widths = [(0, change * (each == axis), 0) for each in range(array.ndim)]
            return lax.pad(array, np.zeros((), array.dtype), widths)

        return {name: resize(each) if name in PARAMETERS else each for name, each in arrays.items()}

    return resized(kernel(dataclasses.replace(head, padding=padding), resized(operands, padding)), -padding)


def _stacked(tokens: Arrays, least_rows: int, most_blocks: float = math.inf) -> Arrays:
    """As [blocks, rows, ...], padded with tokens that aren't wanted."""
    count, rank = tokens["labels"].size, tokens["labels"].ndim
    blocks = int(min(max(math.ceil(count / least_rows), 1), most_blocks))
    rows = count if blocks == 1 else 128 * math.ceil(count / blocks / 128)
    blocks = math.ceil(count / rows)

    def stacked(array: Array) -> Array:
        rest = array.shape[rank:]
        padded = jnp.pad(array.reshape(count, *rest), [(0, blocks * rows - count), *[(0, 0)] * len(rest)])
        return padded.reshape(blocks, rows, *rest)

    return jax.tree.map(stacked, tokens)


def _unstacked(blocks: Arrays, shape: tuple[int, ...]) -> Arrays:
    return {
        name: lax.collapse(each, 0, 2)[: math.prod(shape)].reshape(*shape, *each.shape[2:])
        for name, each in blocks.items()
    }


def _scanned(
    head: Head, parameters: Arrays, blocks: Arrays, results: Collection[str]
) -> tuple[Arrays, Arrays]:
    """The parameters' gradients, and the other results of each block."""

    def step(totals: Arrays, block: Arrays) -> tuple[Arrays, Arrays]:
        found = on_whole_arrays(head, parameters | block, results)
        totals = {name: total + found.pop(name) for name, total in totals.items()}
        # If they were fused into their stacking, the tokens' statistics would read the logits once more.
        return totals, found | lax.optimization_barrier(
            {name: x for name, x in found.items() if name != "dx"}
        )

    zeros = _zeros(head, parameters | blocks, [name for name in results if name in PARAMETERS])
    return lax.scan(step, zeros, blocks)


def in_fixed_blocks(head: Head, operands: Arrays, results: Collection[str], least_rows: int) -> Arrays:
    """For an accelerator, where the host would wait on each turn of a loop whose length depends on data."""
    shape = operands["labels"].shape
    if not all(isinstance(size, int) for size in shape):
        return in_blocks(head, operands, results, least_rows)
    parameters, tokens = _split(head, operands, results)
    if math.prod(shape) <= (rows := _rows(head, parameters["w"], least_rows)):
        return on_whole_arrays(head, parameters | tokens, results)
    totals, by_block = _scanned(head, parameters, _stacked(tokens, rows), results)
    return totals | _unstacked(by_block, shape)


def in_unrolled_blocks(
    head: Head, operands: Arrays, results: Collection[str], least_rows: int, vocab_axes: MeshAxes
) -> Arrays:
    """For a part of the vocabulary, where blocks communicate. Each block waits for the one before it.

    XLA computes a block's logits once, for both its statistics and its gradients.
    """
    compute = functools.partial(on_whole_arrays, head)
    parameters, tokens = _split(head, operands, results)
    blocks = _stacked(tokens, _rows(head, parameters["w"], least_rows), _MOST_UNROLLED)
    totals: Arrays = {}
    by_block: list[Arrays] = []
    for index in range(len(blocks["labels"])):
        block = {name: each[index] for name, each in blocks.items()}
        block, totals, by_block[-1:] = lax.optimization_barrier((block, totals, by_block[-1:]))
        found = on_part_of_vocabulary(compute, head, vocab_axes, parameters | block, results)
        totals = {name: totals.get(name, 0) + found.pop(name) for name in results if name in PARAMETERS}
        by_block.append(found)
    return totals | _unstacked(jax.tree.map(lambda *each: jnp.stack(each), *by_block), tokens["labels"].shape)


def in_interleaved_blocks(
    head: Head, operands: Arrays, results: Collection[str], least_rows: int, shards: int
) -> Arrays:
    """For arrays that XLA shards in a way that we can't see.

    A block takes every nth token along the longest axis, so it is sharded as the whole is, and no token moves
    to another device. That rules out putting the wanted ones first.
    """
    shape = operands["labels"].shape
    if not all(isinstance(size, int) for size in shape):
        return in_blocks(head, operands, results, least_rows)
    parameters, tokens = _split(head, operands, results)
    blocks = math.prod(shape) / (shards * _rows(head, parameters["w"], least_rows))
    if blocks <= 1:
        return on_whole_arrays(head, parameters | tokens, results)
    size, axis = max(shape), int(np.argmax(shape))
    unit = math.gcd(size, shards)
    rows = unit * math.ceil(size / 2 ** math.ceil(math.log2(blocks)) / unit)
    blocks = math.ceil(size / rows)

    def dealt(array: Array) -> Array:
        array = jnp.pad(array, [(0, (rows * blocks - size) * (each == axis)) for each in range(array.ndim)])
        return jnp.moveaxis(array.reshape(*shape[:axis], rows, blocks, *array.shape[axis + 1 :]), axis + 1, 0)

    def collected(array: Array) -> Array:
        return lax.slice_in_dim(
            lax.collapse(jnp.moveaxis(array, 0, axis + 1), axis, axis + 2), 0, size, 1, axis
        )

    totals, by_block = _scanned(head, parameters, jax.tree.map(dealt, tokens), results)
    return totals | jax.tree.map(collected, by_block)
