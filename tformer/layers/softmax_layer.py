"""The paper's attention as the layer that a block calls, on the path that the call asks for."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.blockwise import BLOCK, in_blocks
from tformer.kernels.dropout import dropout, fold_into_dropout_key
from tformer.kernels.fused_attention import fused_attention
from tformer.layers.attention import attention_weights
from tformer.layers.linear import Params
from tformer.layers.slots import Call, by_name, no_parameters
from tformer.layers.taps import no_tap


def softmax_attention(
    params: Params,
    config: ModelConfig,
    query: Float[Array, "... heads q d_k"],
    key: Float[Array, "... heads k d_k"],
    value: Float[Array, "... heads k d_v"],
    call: Call,
) -> Float[Array, "... heads q d_v"]:
    """`attention`, with dropout on the weights."""

    def attend(places: Array | slice, keys: slice, dropout_key: Array | None) -> Array:
        mask = call.visibility.dense(query.shape[-2], key.shape[-2], places, keys)
        weights = attention_weights(
            query[..., places, :],
            key[..., keys, :],
            None if mask is None else mask[..., None, :, :],
            bias=None if call.bias is None else call.bias[..., places, keys],
            tap=call.tap,
        )
        weights = dropout(weights, config.attention_dropout, dropout_key, call.implementation)
        return jnp.einsum("...qk,...kd->...qd", weights, value[..., keys, :])

    path = call.implementation if call.tap is no_tap else "plain"  # A tap needs all the weights.
    if path in ("cudnn", "splash"):
        return _fused(config, query, key, value, call)
    if path != "blockwise" or query.shape[-2] <= BLOCK:
        return attend(slice(None), slice(None), call.dropout_key)
    return in_blocks(
        lambda at, keys: attend(at, keys, fold_into_dropout_key(call.dropout_key, at[0])),
        query.shape[-2],
        call.visibility.reach,
    )


ATTENTIONS = by_name(Layer("softmax", no_parameters, softmax_attention))


def _fused(config: ModelConfig, query: Array, key: Array, value: Array, call: Call) -> Array:
    sees, kernel = call.visibility, call.implementation
    lengths = query.shape[-2], key.shape[-2]
    drops = config.attention_dropout and call.dropout_key is not None
    if drops or call.bias is not None or sees.mask is not None:
        raise InputError(
            f"implementation={kernel!r} takes no mask=, position bias or attention dropout: "
            "use 'blockwise'"
        )
    causal_at_most = all(each is None for each in (sees.query_ids, sees.key_ids, sees.window))
    mask, ids = sees.dense(*lengths), sees.segment_ids(*lengths)
    return fused_attention(
        kernel, query, key, value, mask, ids, sees.causal, sees.window, causal_at_most
    )
