"""tformer's attention inside the multi-head attention of Flax's Linen and NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.api.layers import attention_weights
from tformer.errors import InputError
from tformer.kernels.dropout import dropout
from tformer.kernels.implementation import full_precision
from tformer.layers.masks import causal_mask


@full_precision()
def attention_fn(
    query: Float[Array, "... q heads d_k"],
    key: Float[Array, "... k kv_heads d_k"],
    value: Float[Array, "... k kv_heads d_v"],
    bias: Float[Array, "... heads q k"] | None = None,
    mask: Array | None = None,
    *,  # Linen passes only the arguments that are named here.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    is_causal: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
) -> Float[Array, "... q heads d_v"]:
    """tformer's attention, for the `attention_fn` of Flax's `MultiHeadAttention`, in NNX or Linen.

    It computes what Flax's `dot_product_attention` does, except that a query with nothing to attend
    to gives zeros. As in Flax, `mask` is [..., heads or 1, q, k], and any value but 0 means "may
    attend". The two einsum hooks, through which Linen quantizes attention, get the arguments that
    Flax gives them.

    >>> from flax import nnx
    >>> layer = nnx.MultiHeadAttention(2, 16, attention_fn=tformer.attention_fn, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 16)), decode=False).shape
    (3, 16)
    """
    qk_einsum, value_einsum = qk_attn_weights_einsum, attn_weights_value_einsum
    if precision is not None and (qk_einsum or value_einsum):
        raise InputError("an einsum hook would ignore precision: give one or the other")
    dtype, group = dtype or jnp.result_type(query, key, value), query.shape[-2] // key.shape[-2]
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    key, value = jnp.repeat(key, group, -2), jnp.repeat(value, group, -2)
    mask = None if mask is None else jnp.asarray(mask, bool)
    if is_causal:
        earlier = causal_mask(query.shape[-3], key.shape[-3])
        mask = earlier if mask is None else jnp.where(earlier, mask, False)

    einsum = functools.partial(jnp.einsum, precision=precision)
    if precision is not None:
        wide = jnp.promote_types(dtype, jnp.float32)
        qk_einsum = functools.partial(einsum, preferred_element_type=wide)
    weights = _weights(query, key, mask, bias, qk_einsum)
    if module:
        kind = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(kind, "attention_weights", weights)
    if dropout_rate and not deterministic:
        shape = weights.shape[-2:] if broadcast_dropout else weights.shape
        kept = dropout(jnp.ones(shape, weights.dtype), dropout_rate, dropout_rng)
        weights *= jnp.broadcast_to(kept, weights.shape)
    return (value_einsum or einsum)("...hqk,...khd->...qhd", weights, value)


def _weights(
    query: Float[Array, "... q heads d_k"],
    key: Float[Array, "... k heads d_k"],
    mask: Array | None,
    bias: Float[Array, "... heads q k"] | None,
    qk_einsum: Callable[..., Array] | None,
) -> Float[Array, "... heads q k"]:
    """`attention_weights` for inputs in Flax's layout. If given, `qk_einsum` computes Q Kᵀ."""
    by_head = query.swapaxes(-2, -3), key.swapaxes(-2, -3)
    if qk_einsum is None:
        return attention_weights(*by_head, mask, bias=bias)
    # Flax scales the queries first, and a hook that quantizes must round the same numbers.
    scores = qk_einsum("...qhd,...khd->...hqk", query / query.shape[-1] ** 0.5, key)
    if bias is not None:
        scores = jnp.add(*jnp.broadcast_arrays(scores, jnp.asarray(bias)))

    def replace_scores(name: str, value: Array) -> Array:
        return scores.astype(value.dtype) if name == "scores" else value

    # The bias is passed too, because where it is -inf it masks. `jit` drops the unused product.
    return attention_weights(*by_head, mask, bias=bias, tap=replace_scores)
