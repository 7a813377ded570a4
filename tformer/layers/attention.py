"""Scaled dot-product attention (section 3.2.1 of the paper)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tformer.kernels.implementation import full_precision
from tformer.layers.taps import Tap, no_tap


@full_precision()
def attention(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    value: Float[Array, "... k d_v"],
    mask: Bool[Array, "... q k"] | None,
    scale: float | Array,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
    dropout: Callable[[Array], Array] = lambda weights: weights,
) -> Float[Array, "... q d_v"]:
    """softmax(Q Kᵀ · scale) V, equation 1 of the paper, where the scale is 1/√d_k."""
    weights = attention_weights(query, key, mask, scale, bias, tap)
    return jnp.einsum("...qk,...kd->...qd", dropout(weights), value)


@full_precision()
def attention_weights(
    query: Float[Array, "... q d_k"],
    key: Float[Array, "... k d_k"],
    mask: Bool[Array, "... q k"] | None,
    scale: float | Array,
    bias: Float[Array, "... q k"] | None = None,
    tap: Tap = no_tap,
) -> Float[Array, "... q k"]:
    """softmax(Q Kᵀ · scale + bias) over the keys that `mask` allows, in at least float32."""
    dtype = jnp.result_type(query, key, float)
    wide = jnp.promote_types(dtype, jnp.float32)
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=wide) * scale
    if bias is not None:
        scores = jnp.add(*jnp.broadcast_arrays(scores, bias))
        mask = jnp.where(scores == -jnp.inf, False, True if mask is None else mask)
    scores = tap("scores", scores)
    if mask is None:
        return tap("weights", jax.nn.softmax(scores).astype(dtype))
    # The lowest finite score, because -inf makes NaN of a row that is masked whole.
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(wide).min))
    return tap("weights", jnp.where(mask, weights, 0).astype(dtype))
