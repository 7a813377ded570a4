"""The whole model (figure 1 of the paper)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.kernels.dropout import dropout, split_dropout_key
from tformer.layers.block import Vectors
from tformer.layers.call import Call
from tformer.layers.embedding import embed, init_embedding, init_table, look_up, to_logits
from tformer.layers.linear import Params
from tformer.layers.norm import init_norm, norm
from tformer.layers.sequence import encode_positions, for_sequence
from tformer.models.classifier import init_classifier
from tformer.models.stack import init_stack, stack
from tformer.models.tokens import Tokens


def init_model(key: Array, config: ModelConfig) -> Params:
    """Random float32 parameters for `apply_model`: `embedding`, and `encoder`, `decoder` or both.

    With `config.labels` there is a classifier's head too.

    >>> sizes = dict(vocab_size=100, d_model=16, d_ff=32, num_heads=2)
    >>> config = tformer.ModelConfig(**sizes, encoder_layers=0, decoder_layers=1)
    >>> params = tformer.init_model(jax.random.key(0), config)
    >>> sorted(params), params["embedding"]["tokens"].shape
    (['decoder', 'embedding'], (100, 16))
    """
    keys = jax.random.split(key, 3)
    params = {"embedding": init_embedding(keys[0], config)}
    if config.encoder_layers:
        params["encoder"] = init_stack(keys[1], config, config.encoder_layers)
    if config.decoder_layers:
        params["decoder"] = init_stack(
            keys[2], config, config.decoder_layers, cross_attention=config.encoder_layers > 0
        )
    for name in ("encoder", "decoder") if config.embedding_norm else ():
        if name in params:
            params[name]["embedding_norm"] = init_norm(key, config)
    if config.token_types:
        table = init_table(jax.random.fold_in(key, 3), config.token_types, config)
        params["encoder"]["token_types"] = table
    return params | init_classifier(jax.random.fold_in(key, 4), config) if config.labels else params


def apply_model(
    params: Params, config: ModelConfig, tokens: Tokens, source: Tokens | None, call: Call
) -> Float[Array, "... length vocab_size"]:
    """The logits at each of `tokens`, in the parameters' dtype."""
    x = hidden_states(params, config, tokens, source, call, parameter_dtype(params))
    return call.tap("logits", to_logits(params["embedding"], config, x).astype(x.dtype))


def hidden_states(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    source: Tokens | None,
    call: Call,
    dtype: DTypeLike,
) -> Vectors:
    """The last stack's output, computed in `dtype`. The encoder reads any `source` first."""
    source_key, key = split_dropout_key(call.dropout_key, 2)
    if not config.decoder_layers:
        return encode(params, config, tokens, call, key, dtype)
    memory = None if source is None else encode(params, config, source, call, source_key, dtype)
    memory_ids = None if source is None else source.segment_ids
    return decode(params, config, tokens, memory, memory_ids, call, key, dtype)


def encode(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    call: Call,
    dropout_key: Array | None,
    dtype: DTypeLike,
) -> Vectors:
    """The encoder's output, which the paper calls z, and a decoder its memory."""
    call = for_sequence(
        call.within("encoder", dropout_key=dropout_key, token_count=tokens.count),
        tokens.shape,
        causal=False,
        segment_ids=tokens.segment_ids,
        positions=tokens.positions,
    )
    return run_stack(params, config, "encoder", tokens, call, dtype)


def decode(
    params: Params,
    config: ModelConfig,
    tokens: Tokens,
    memory: Vectors | None,
    memory_segment_ids: Array | None,
    call: Call,
    dropout_key: Array | None,
    dtype: DTypeLike,
) -> Vectors:
    """The decoder's output, in which each token has seen the earlier ones and any `memory`."""
    call = for_sequence(
        call.within("decoder", dropout_key=dropout_key, token_count=tokens.count),
        tokens.shape,
        causal=True,
        segment_ids=tokens.segment_ids,
        positions=tokens.positions,
        memory=memory,
        memory_segment_ids=memory_segment_ids,
    )
    return run_stack(params, config, "decoder", tokens, call, dtype)


def run_stack(
    params: Params, config: ModelConfig, name: str, tokens: Tokens, call: Call, dtype: DTypeLike
) -> Vectors:
    """Embeds tokens, adds their positions, and passes them through the encoder or the decoder."""
    own, (embedding_key, stack_key) = params[name], split_dropout_key(call.dropout_key, 2)
    position_vectors, call = encode_positions(own.get("positions", {}), config, call)
    x = embed(params["embedding"], config, tokens.ids, position_vectors, call.tap)
    if config.token_types:
        types = jnp.zeros(tokens.shape, int) if tokens.types is None else tokens.types
        x += look_up(own["token_types"], types) * config.input_scale
    if config.embedding_norm:
        x = norm(own["embedding_norm"], config, x, call.within("embedding_norm", dropout_key=None))
    x = dropout(x.astype(dtype), config.dropout, embedding_key, call.implementation)
    return stack(own, config, x, dataclasses.replace(call, dropout_key=stack_key))


def parameter_dtype(params: Params) -> jnp.dtype:
    """The dtype that the public functions compute in."""
    return params["embedding"]["tokens"].dtype
