"""Runs each token through the experts that it chose, at a cost that follows those alone.

The tokens are sorted by expert into blocks of one size, with padding at the end of each expert's
last block. There are enough blocks for any routing, so no token is dropped. Each block then gets
its expert's weights: in a loop on a CPU, and in one batched matmul on an accelerator.
`jax.lax.ragged_dot` would be shorter, but on a CPU it computes every expert for every token:
`benchmarks/experts.py` compares the two.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from tformer.kernels.hardware import on_cpu
from tformer.kernels.implementation import full_precision
from tformer.kernels.mesh import ROWS, on_each_device, padded, shards

Weights = dict[str, Float[Array, "experts inputs outputs"]]
Linear = Callable[[str, Array], Array]  # x W, for the expert's matrix of this name.
Network = Callable[[Linear, Array], Array]

_SPLIT_BY_INPUTS = "contract"  # It reads the hidden units, which the other matrices write.
_EFFICIENT_BLOCK, _BLOCKS_PER_EXPERT = 64, 8
_COPY = 256
_SPARE_ROOM = 1.25


def routed(
    network: Network,
    weights: Weights,
    x: Float[Array, "tokens d_model"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
) -> Float[Array, "tokens d_model"]:
    """For each token, the sum of its gates times the outputs of the `chosen` experts' networks.

    On a mesh each device sorts its own rows, and `tensor` splits every expert's hidden units. Under
    FSDP the weights come to the tokens, or the tokens go to their experts if that moves less.
    """
    sends = _sends_tokens(weights, x, chosen)

    def own_part(weights: Weights, x: Array, chosen: Array, gates: Array) -> Array:
        outputs = (_on_their_devices if sends else in_sorted_blocks)(network, weights, x, chosen)
        return (gates[..., None].astype(x.dtype) * outputs).sum(1)[None]

    axes = {name: 1 if name == _SPLIT_BY_INPUTS else 2 for name in weights}
    weights = {name: padded(weights[name], shards("tensor"), axis) for name, axis in axes.items()}
    of_experts = "fsdp" if sends else None
    specs = {name: P(of_experts, *[None] * (axis - 1), "tensor") for name, axis in axes.items()}
    tokens = (padded(each, shards(*ROWS)) for each in (x, chosen, gates))
    parts = on_each_device(own_part, (specs, *[P(ROWS)] * 3), P("tensor", ROWS))(weights, *tokens)
    return parts.sum(0)[: len(x)]


def _sends_tokens(weights: Weights, x: Array, chosen: Array) -> bool:
    """Whether the experts divide among the devices of `fsdp`, and outweigh a device's tokens.

    In a training step, tokens travel there and back in each pass. Weights are gathered, and their
    gradients summed.
    """
    if shards("fsdp") == 1 or len(weights[_SPLIT_BY_INPUTS]) % shards("fsdp"):
        return False
    of_tokens = 4 * _SPARE_ROOM * x.nbytes * chosen.shape[1] / shards(*ROWS)
    return of_tokens < 2 * sum(each.nbytes for each in weights.values()) / shards("tensor")


def _on_their_devices(network: Network, weights: Weights, x: Array, chosen: Array) -> Array:
    """`in_sorted_blocks` under expert parallelism, where a device has only its share of `weights`.

    A round sends each device a fixed number of tokens, with spare room. If any device is chosen
    more often than that, further rounds follow, so no token is dropped.
    """
    devices, count = jax.lax.axis_size("fsdp"), chosen.size
    homes, experts = jnp.divmod(chosen.ravel(), len(weights[_SPLIT_BY_INPUTS]))
    queues = jax.nn.one_hot(homes, devices, dtype=int)
    turns = (queues * queues.cumsum(0)).sum(1) - 1
    room = min(count, math.ceil(_SPARE_ROOM * count / devices))
    last_round = jax.lax.pmax(turns.max(), ROWS) // room

    def exchanged(rows: Array) -> Array:
        return jax.lax.all_to_all(rows, "fsdp", 0, 0, tiled=True)

    def one_round(number: Array | int) -> Array:
        nowhere = devices * room + jnp.arange(count)
        slots = jnp.where(turns // room == number, homes * room + turns % room, nowhere)
        vectors = exchanged(_placed(x.repeat(chosen.shape[1], 0), slots, devices * room))
        wanted = exchanged(_placed(experts[:, None], slots, devices * room))
        outputs = in_sorted_blocks(network, weights, vectors, wanted)
        return _taken(exchanged(outputs[:, 0]), slots)

    def add_round(total: Array, number: Array) -> tuple[Array, None]:
        is_needed = number <= last_round
        return jax.lax.cond(is_needed, lambda: total + one_round(number), lambda: total), None

    @jax.checkpoint
    def add_rounds(total: Array) -> Array:
        numbers = jnp.arange(1, math.ceil(count / room))
        rest = functools.partial(jax.lax.scan, jax.checkpoint(add_round), total, numbers)
        return jax.lax.cond(last_round > 0, lambda: rest()[0], lambda: total)

    return add_rounds(one_round(0)).reshape(*chosen.shape, -1)


def _placed(rows: Array, slots: Array, count: int) -> Array:
    """`count` rows of zeros, with the given ones at those of their slots that are in range."""
    zeros = jnp.zeros((count, *rows.shape[1:]), rows.dtype)
    return zeros.at[slots].set(rows, mode="drop", unique_indices=True)


def _taken(rows: Array, slots: Array) -> Array:
    """Undoes `_placed`."""
    return rows.at[slots].get(mode="fill", fill_value=0, unique_indices=True)


def in_sorted_blocks(
    network: Network,
    weights: Weights,
    x: Float[Array, "tokens d_model"],
    chosen: Int[Array, "tokens k"],
) -> Float[Array, "tokens k d_model"]:
    """The output of each chosen expert."""
    experts, flat = len(weights[_SPLIT_BY_INPUTS]), chosen.ravel()
    size = _block_size(len(flat) / experts)
    count = (len(flat) + min(experts, len(flat)) * (size - 1)) // size

    order, loads = jnp.argsort(flat), jnp.bincount(flat, length=experts)
    padding = -loads % size
    sorted_slots = jnp.arange(len(flat)) + (padding.cumsum() - padding)[flat[order]]
    slots = jnp.zeros_like(order).at[order].set(sorted_slots)
    ends = (loads + padding).cumsum()[:-1]
    owners = jnp.searchsorted(ends, size * jnp.arange(count), side="right", method="compare_all")

    def run_block(block: tuple[Array, Array]) -> Array:
        vectors, owner = block
        return network(lambda name, x: _times_one(x, weights[name], owner), vectors)

    blocks = _placed(x.repeat(chosen.shape[1], 0), slots, count * size).reshape(count, size, -1)
    outputs = jax.lax.map(run_block, (blocks, owners), batch_size=None if on_cpu() else count)
    return _taken(jax.lax.collapse(outputs, 0, 2), slots).reshape(*chosen.shape, -1)


# Without the checkpoint, the backward pass would keep a copy of the matrix for each block.
@functools.partial(jax.checkpoint, prevent_cse=False)
@full_precision()
def _times_one(x: Array, matrices: Array, index: Array) -> Array:
    return x @ jnp.asarray(matrices)[index].astype(x.dtype)


def _block_size(mean_load: float) -> int:
    """A power of two. Small blocks waste less on padding, and large ones multiply faster.

    An accelerator copies the weights for each block, which takes as long as `_COPY` tokens do.
    """
    best = (
        max(_EFFICIENT_BLOCK, mean_load / _BLOCKS_PER_EXPERT)
        if on_cpu()
        else (_COPY * mean_load) ** 0.5
    )
    wanted = max(1, min(mean_load, best))
    return 2 ** math.ceil(math.log2(wanted))
