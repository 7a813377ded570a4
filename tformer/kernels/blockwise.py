"""Attention for a block of queries at a time, so that memory grows only with the length.

No block's weights are kept: the backward pass computes them again (Rabe and Staats, 2021).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

BLOCK = 128  # Queries.
_GROUPS = 4  # Each is compiled apart, to leave out the keys that none of its queries can reach.


def in_blocks(
    attend: Callable[[Int[Array, " block"], slice], Float[Array, "... block d_v"]],
    queries: int,
    reach: Callable[[int, int], slice],
) -> Float[Array, "... queries d_v"]:
    """`attend(places, keys)` gives the context vectors of some queries from a slice of the keys.

    `reach(first, last)` is the slice that those queries, and all between them, may attend to.
    """
    places = np.minimum(np.arange(queries + -queries % BLOCK), queries - 1).reshape(-1, BLOCK)
    alike = reach(0, 0) == reach(queries - 1, queries - 1)
    parts = []
    for group in np.array_split(places, 1 if alike else min(_GROUPS, len(places))):
        keys = reach(group[0, 0], group[-1, -1])
        one_block = jax.checkpoint(lambda at, keys=keys: attend(at, keys), prevent_cse=False)
        blocks = jnp.moveaxis(jax.lax.map(one_block, jnp.asarray(group, jnp.int32)), 0, -3)
        parts.append(jax.lax.collapse(blocks, blocks.ndim - 3, blocks.ndim - 1))
    return jnp.concatenate(parts, -2)[..., :queries, :]
