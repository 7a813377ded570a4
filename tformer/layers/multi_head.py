"""Multi-head self- and cross-attention (section 3.2.2 of the paper)."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.kernels.dropout import dropout
from tformer.kernels.implementation import Implementation
from tformer.layers.attention import attention_weights
from tformer.layers.inputs import checked_vectors
from tformer.layers.linear import Params, init_linear, linear
from tformer.layers.masks import Visibility


@struct.dataclass
class KeyValues:
    """What a sequence offers to each head. Decoding keeps it from one step to the next."""

    key: Float[Array, "... heads length d_k"]
    value: Float[Array, "... heads length d_v"]

    def write(self, new: "KeyValues", start: int | Array) -> "KeyValues":
        """A copy with `new` at the positions from `start` on."""
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, -2), self, new
        )


def init_multi_head_attention(key: Array, config: ModelConfig) -> Params:
    """W^Q, W^K, W^V and W^O. The heads' matrices stand side by side in each."""
    keys = jax.random.split(key, 4)
    all_keys, all_values = (config.num_heads * d for d in (config.key_width, config.value_width))
    return {
        "query": init_linear(keys[0], config.d_model, all_keys),
        "key": init_linear(keys[1], config.d_model, all_keys),
        "value": init_linear(keys[2], config.d_model, all_values),
        "output": init_linear(keys[3], all_values, config.d_model),
    }


def multi_head_attention(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... q d_model"],
    memory: Float[Array, "... k d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... q"] | None = None,
    memory_segment_ids: Int[Array, "... k"] | None = None,
    mask: Bool[Array, "... q k"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
) -> Float[Array, "... q d_model"]:
    """Concat(head_1, …, head_h) W^O, where head_i = attention(x W_i^Q, m W_i^K, m W_i^V).

    m is `memory` for cross-attention, and `x` itself without one. A query attends where `causal`,
    the segment ids and `mask` all allow it; every head gets the same mask.
    """
    x, memory = checked_vectors(config, x, memory, segment_ids, memory_segment_ids, mask)
    if memory is None:
        memory, memory_segment_ids = x, segment_ids
    offered = project_key_values(params, config, memory, implementation)
    visibility = Visibility(causal, segment_ids, memory_segment_ids, mask)
    return attend(params, config, x, offered, visibility, dropout_key, implementation)


def project_key_values(
    params: Params,
    config: ModelConfig,
    memory: Float[Array, "... k d_model"],
    implementation: Implementation,
) -> KeyValues:
    """The half of multi-head attention that does not depend on the queries."""
    key = _split_heads(linear(params["key"], memory, implementation), config.num_heads)
    value = _split_heads(linear(params["value"], memory, implementation), config.num_heads)
    return KeyValues(key, value)


def attend(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... q d_model"],
    offered: KeyValues,
    visibility: Visibility,
    dropout_key: Array | None,
    implementation: Implementation,
) -> Float[Array, "... q d_model"]:
    """The other half: the queries of `x` gather values, and W^O joins the heads."""
    query = _split_heads(linear(params["query"], x, implementation), config.num_heads)
    mask = visibility.dense(query.shape[-2], offered.key.shape[-2])
    weights = attention_weights(query, offered.key, None if mask is None else mask[..., None, :, :])
    weights = dropout(weights, config.attention_dropout, dropout_key, implementation)
    context = jnp.einsum("...qk,...kd->...qd", weights, offered.value)
    return linear(params["output"], _join_heads(context), implementation)


def _split_heads(x: Float[Array, "... n heads*d"], heads: int) -> Float[Array, "... heads n d"]:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def _join_heads(x: Float[Array, "... heads n d"]) -> Float[Array, "... n heads*d"]:
    return jax.lax.collapse(x.swapaxes(-2, -3), x.ndim - 2)
