"""Attention for a block of queries at a time, each with only the keys that it can reach."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tformer.kernels.hardware import on_cpu

BLOCK = 128  # Queries.
_LEAST_HALVED = 64  # The shortest rows on which a gain was measured.
_GROUPS = 4  # Each is compiled apart, to leave out the keys that none of its queries can reach.


def in_blocks(
    attend: Callable[[Int[Array, " block"], slice], Float[Array, "... block d_v"]],
    queries: int,
    reach: Callable[[int, int], slice],
) -> Float[Array, "... queries d_v"]:
    """Attention in memory that grows only with the length, as in FlashAttention.

    `attend(indices, keys)` gives the context vectors of some queries from a slice of the keys.
    `reach(first, last)` is the slice that those queries, and all between them, may attend to.
    No block's weights are kept: the backward pass computes them again (Rabe and Staats, 2021).
    """
    indices = np.minimum(np.arange(queries + -queries % BLOCK), queries - 1).reshape(-1, BLOCK)
    alike = reach(0, 0) == reach(queries - 1, queries - 1)
    parts = []
    for group in np.array_split(indices, 1 if alike else min(_GROUPS, len(indices))):
        keys = reach(group[0, 0], group[-1, -1])
        one_block = jax.checkpoint(lambda at, keys=keys: attend(at, keys), prevent_cse=False)
        blocks = jnp.moveaxis(jax.lax.map(one_block, jnp.asarray(group, jnp.int32)), 0, -3)
        parts.append(jax.lax.collapse(blocks, blocks.ndim - 3, blocks.ndim - 1))
    return jnp.concatenate(parts, -2)[..., :queries, :]


def gains_by_halves(query: Float[Array, "... q d_k"]) -> bool:
    """Whether causal attention is faster `in_halves`. That has been measured only on a CPU."""
    return query.shape[-2] >= _LEAST_HALVED and on_cpu()


def in_halves(attend: Callable[[slice, slice], Array], queries: int) -> Array:
    """Causal self-attention without the quarter of the scores that is masked whole."""
    first, second = slice(queries // 2), slice(queries // 2, None)
    return jnp.concatenate([attend(first, first), attend(second, slice(None))], -2)
