"""tformer's attention inside the multi-head attention of Flax's Linen and NNX."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.kernels.dropout import dropout
from tformer.layers.attention import attention_weights
from tformer.layers.masks import causal_mask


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
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
) -> Float[Array, "... q heads d_v"]:
    """Flax's `dot_product_attention`, but that a query with nothing to attend to gives zeros.

    As in Flax, `mask` is [..., heads or 1, q, k], and any value but 0 means "may attend".
    """
    dtype, group = dtype or jnp.result_type(query, key, value), query.shape[-2] // key.shape[-2]
    query, key, value = (jnp.asarray(x, dtype).swapaxes(-2, -3) for x in (query, key, value))
    key, value = jnp.repeat(key, group, -3), jnp.repeat(value, group, -3)
    mask = None if mask is None else jnp.asarray(mask, bool)
    if is_causal:
        earlier = causal_mask(query.shape[-2], key.shape[-2])
        mask = earlier if mask is None else jnp.where(earlier, mask, False)
    level = precision and jax.lax.Precision(precision).name.lower()
    with jax.default_matmul_precision(level) if level else contextlib.nullcontext():
        weights = attention_weights(query, key, mask, bias=bias)
        if module:
            kind = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
            module.sow(kind, "attention_weights", weights)
        if dropout_rate and not deterministic:
            shape = weights.shape[-2:] if broadcast_dropout else weights.shape
            kept = dropout(jnp.ones(shape, weights.dtype), dropout_rate, dropout_rng)
            weights *= jnp.broadcast_to(kept, weights.shape)
        return jnp.einsum("...hqk,...hkd->...qhd", weights, value)
