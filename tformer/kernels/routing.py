"""Runs each token through the experts that it chose, at a cost that follows those alone.

The tokens are sorted by expert into blocks of one size, with padding at the end of each expert's
last block. There are enough blocks for any routing, so no token is dropped. A loop then gives each
block its expert's weights. `jax.lax.ragged_dot` would be shorter, but on a CPU it computes every
expert for every token: `benchmarks/experts.py` compares the two.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from tformer.kernels.implementation import full_precision
from tformer.kernels.mesh import ROWS, on_each_device, padded, shards

Weights = dict[str, Float[Array, "experts inputs outputs"]]
Linear = Callable[[str, Array], Array]  # x W, for the expert's matrix of this name.
Network = Callable[[Linear, Array], Array]

_SPLIT_BY_INPUTS = "contract"  # It reads the hidden units, which the other matrices write.
_EFFICIENT_BLOCK, _BLOCKS_PER_EXPERT = 64, 8


def routed(
    network: Network,
    weights: Weights,
    x: Float[Array, "tokens d_model"],
    chosen: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
) -> Float[Array, "tokens d_model"]:
    """For each token, the sum of its gates times the outputs of the `chosen` experts' networks.

    On a mesh each device sorts its own rows, and `tensor` splits every expert's hidden units.
    """

    def own_part(weights: Weights, x: Array, chosen: Array, gates: Array) -> Array:
        outputs = in_sorted_blocks(network, weights, x, chosen)
        return (gates[..., None].astype(x.dtype) * outputs).sum(1)[None]

    axes = {name: 1 if name == _SPLIT_BY_INPUTS else 2 for name in weights}
    weights = {name: padded(weights[name], shards("tensor"), axis) for name, axis in axes.items()}
    specs = {name: P(*[None] * axis, "tensor") for name, axis in axes.items()}
    tokens = (padded(each, shards(*ROWS)) for each in (x, chosen, gates))
    parts = on_each_device(own_part, (specs, *[P(ROWS)] * 3), P("tensor", ROWS))(weights, *tokens)
    return parts.sum(0)[: len(x)]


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
    token_in_slot = jnp.zeros(count * size, int).at[sorted_slots].set(order // chosen.shape[1])
    ends = (loads + padding).cumsum()[:-1]
    owners = jnp.searchsorted(ends, size * jnp.arange(count), side="right", method="compare_all")

    def run_block(block: tuple[Array, Array]) -> Array:
        vectors, owner = block
        return network(lambda name, x: _times_one(x, weights[name], owner), vectors)

    outputs = jax.lax.map(run_block, (x[token_in_slot].reshape(count, size, -1), owners))
    return jax.lax.collapse(outputs, 0, 2)[slots].reshape(*chosen.shape, -1)


# Without the checkpoint, the backward pass would keep a copy of the matrix for each block.
@functools.partial(jax.checkpoint, prevent_cse=False)
@full_precision()
def _times_one(x: Array, matrices: Array, index: Array) -> Array:
    return x @ jnp.asarray(matrices)[index].astype(x.dtype)


def _block_size(mean_load: float) -> int:
    """A power of two. Small blocks waste less on padding, and large ones multiply faster."""
    wanted = max(1, min(mean_load, _EFFICIENT_BLOCK), mean_load / _BLOCKS_PER_EXPERT)
    return 2 ** math.ceil(math.log2(wanted))
