"""A short convolution over the tokens, with its own weights for each feature."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tformer.kernels.broadcast import for_each_token
from tformer.layers.call import Call


def init_convolution(key: Array, tokens: int, width: int) -> Float[Array, "tokens width"]:
    """Random weights, with a row for each token that the convolution sees, the earliest first."""
    return jax.random.uniform(key, (tokens, width), "float32", -0.5, 0.5)


def convolution(
    weights: Float[Array, "tokens width"],
    x: Float[Array, "... length width"],
    call: Call,
    ahead: int = 0,
) -> Float[Array, "... length width"]:
    """A weighted sum of each token, the `ahead` tokens after it, and those before it.

    It stays within a document. While decoding, its state is the last few tokens' vectors.
    """
    ids, length, behind = call.segment_ids, x.shape[-2], len(weights) - 1 - ahead
    x = jnp.where(ids[..., None] != 0, x, 0)
    around = [*[(0, 0)] * (x.ndim - 2), (behind, ahead), (0, 0)]
    joined = jnp.pad(x, around)
    if call.cache is not None:  # The tokens of the steps before come after this one's padding.
        put = jax.vmap(lambda row, old, at: jax.lax.dynamic_update_slice_in_dim(row, old, at, 0))
        joined = put(joined, call.read_state(joined[:, :behind]), (ids == 0).sum(-1))
        call.write_state(joined[:, length:])
    own = document_starts(ids).cumsum(-1)[..., None]
    documents, total = jnp.pad(own, around), jnp.zeros_like(x)
    for first, row in enumerate(weights):
        near = np.s_[..., first : first + length, :]
        factors = for_each_token(row, x.shape, call.implementation)
        total += jnp.where(documents[near] == own, joined[near], 0) * factors
    return total


def document_starts(segment_ids: Int[Array, "... length"]) -> Bool[Array, "... length"]:
    """Marks where a row's second and later documents start. Padding within one does not end it."""
    index = jnp.broadcast_to(jnp.arange(segment_ids.shape[-1]), segment_ids.shape)
    last_real = jax.lax.cummax(jnp.where(segment_ids != 0, index, 0), axis=index.ndim - 1)
    latest = jnp.take_along_axis(segment_ids, last_real, -1)
    before = jnp.concatenate([latest[..., :1], latest[..., :-1]], -1)
    return (latest != before) & (before != 0)
