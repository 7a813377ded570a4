"""Where a token stands (section 3.5 of the paper)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def sinusoidal_positions(positions: Int[Array, "..."], d_model: int) -> Float[Array, "... d_model"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is its cosine."""
    frequencies = 10000.0 ** (-np.arange(0, d_model, 2) / d_model)
    angles = jnp.tensordot(jnp.asarray(positions, float), frequencies, axes=0, precision="highest")
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return jax.lax.collapse(pairs, pairs.ndim - 2)[..., :d_model]


def positions_in_segments(segment_ids: Int[Array, "... length"]) -> Int[Array, "... length"]:
    """Counts 0, 1, 2… anew wherever the segment id changes. Padding stands at position 0."""
    index = jnp.broadcast_to(jnp.arange(segment_ids.shape[-1]), segment_ids.shape)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=-1), index, 0)
    return jnp.where(segment_ids == 0, 0, index - jax.lax.cummax(starts, axis=index.ndim - 1))
