"""Scaled dot-product attention (section 3.2.1 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tformer.errors import InputError
from tformer.layers.masks import checked_mask
from tformer.layers.taps import Tap, checks_its_tap, no_tap


@checks_its_tap
def attention(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    value: Float[Array, "... k d_v"],
    mask: Bool[Array, "... q k"] | None = None,
    *,
    scale: float | Array | None = None,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... q d_v"]:
    """softmax(Q Kᵀ / √d_k) V: each query's context vector is a weighted mean of the values."""
    weights = attention_weights(query, key, mask, scale=scale, bias=bias, tap=tap)
    value = jnp.asarray(value)
    if value.shape[-2:-1] != weights.shape[-1:]:
        raise InputError(f"{weights.shape[-1]} keys need as many values, not shape {value.shape}")
    return jnp.einsum("...qk,...kd->...qd", weights, value)


@checks_its_tap
def attention_weights(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    mask: Bool[Array, "... q k"] | None = None,
    *,
    scale: float | Array | None = None,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... q k"]:
    """softmax(Q Kᵀ · scale + bias) over the keys that `mask` allows; `scale` defaults to 1/√d_k.

    A bias of -inf masks too. A query that may attend to nothing gets zeros. The softmax runs in
    at least float32. `tap` sees the `scores` before the mask, and the `weights`.
    """
    query, key = jnp.asarray(query), jnp.asarray(key)
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1]:
        raise InputError(
            f"query and key must be [..., length, d_k] with one d_k, not {query.shape}, {key.shape}"
        )
    dtype = jnp.result_type(query, key, float)
    wide = jnp.promote_types(dtype, jnp.float32)
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=wide)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    mask = None if mask is None else checked_mask(mask, *scores.shape[-2:])
    if bias is not None:
        scores = jnp.add(*jnp.broadcast_arrays(scores, jnp.asarray(bias)))
        mask = jnp.where(scores == -jnp.inf, False, True if mask is None else mask)
    scores = tap("scores", scores)
    if mask is None:
        return tap("weights", jax.nn.softmax(scores).astype(dtype))
    # The lowest finite score, because -inf makes NaN of a row that is masked whole.
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(wide).min))
    return tap("weights", jnp.where(mask, weights, 0).astype(dtype))
