"""The decoder a few tokens at a time, with the keys and values of earlier tokens kept."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.layers.block import cached_block, project_memory
from tformer.layers.embedding import embed, to_logits
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.multi_head import KeyValues
from tformer.models.stack import final_norm, unstack_blocks
from tformer.models.tokens import Tokens
from tformer.models.transformer import read

Cache = tuple[KeyValues, ...]


@struct.dataclass
class Decoder:
    """What stays the same from step to step, so that it is computed once.

    Leading axes broadcast against those of the tokens: a memory of [batch, 1] serves
    [batch, beams] hypotheses.
    """

    blocks: list[Params]
    memories: list[KeyValues | None]
    memory_segment_ids: Int[Array, "... source_length"] | None


def prepare_decoder(params: Params, config: ModelConfig, source: Tokens | None) -> Decoder:
    """Encodes the source, if any, and projects it for each block's cross-attention."""
    memory = None
    if source is not None:
        memory = read(params, config, "encoder", source, _dtype(params), "plain")
    blocks = unstack_blocks(params["decoder"])
    memories = [project_memory(block, config, memory, "plain") for block in blocks]
    return Decoder(blocks, memories, None if source is None else source.segment_ids)


def empty_cache(params: Params, config: ModelConfig, batch: tuple[int, ...], length: int) -> Cache:
    """Room for `length` tokens in each block."""
    key, value = (
        jnp.zeros((*batch, config.num_heads, length, width), _dtype(params))
        for width in (config.key_width, config.value_width)
    )
    return (KeyValues(key, value),) * config.decoder_layers


def decode_step(
    params: Params,
    config: ModelConfig,
    decoder: Decoder,
    cache: Cache,
    tokens: Int[Array, "... n"],
    start: int | Array,
) -> tuple[Float[Array, "... n vocab_size"], Cache]:
    """The logits for `tokens`, which follow the `start` tokens in `cache`, and the fuller cache."""
    x = embed(params["embedding"], config, tokens, start + jnp.arange(tokens.shape[-1]), "decoder")
    own = Visibility(causal=True, offset=start)
    cross = Visibility(key_ids=decoder.memory_segment_ids)
    written = []
    for block, memory, past in zip(decoder.blocks, decoder.memories, cache, strict=True):
        x, seen = cached_block(block, config, x, memory, own, cross, past, None, "plain")
        written.append(seen)
    return to_logits(params["embedding"], final_norm(params["decoder"], config, x)), tuple(written)


def _dtype(params: Params) -> jnp.dtype:
    return params["embedding"]["tokens"].dtype
