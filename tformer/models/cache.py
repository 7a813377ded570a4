"""The decoder a few tokens at a time, with the keys and values of earlier tokens kept."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig
from tformer.kernels.implementation import for_reading
from tformer.kernels.unfused import unfused
from tformer.layers.block import Sight, cached_block, project_memory
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.layers.masks import Visibility
from tformer.layers.multi_head import KeyValues
from tformer.layers.placing import place
from tformer.layers.slots import Call
from tformer.models.stack import final_norm, unstack_blocks
from tformer.models.tokens import Tokens
from tformer.models.transformer import first_vectors, read

Cache = tuple[KeyValues, ...]

_MOST_SHARING_BEAMS = 16  # Attention over a shared KV cache costs the square of their number.


@struct.dataclass
class Decoder:
    """What stays the same from step to step, so that it is computed once.

    Leading axes broadcast against those of the tokens: a memory of [batch, 1] serves
    [batch, beams] hypotheses. `padding` counts the places before a row's first token, so that
    prompts of several lengths can end together.
    """

    blocks: list[Params]
    memories: list[KeyValues | None]
    memory_segment_ids: Int[Array, "... source_length"] | None
    padding: Int[Array, "..."]


def prepare_decoder(
    params: Params, config: ModelConfig, source: Tokens | None, padding: int | Array = 0
) -> Decoder:
    """Encodes the source, if any, and projects it for each block's cross-attention."""
    memory = None
    if source is not None:
        implementation = for_reading(source.ids.shape[-1])
        memory = read(params, config, "encoder", source, _dtype(params), implementation)
    blocks = unstack_blocks(params["decoder"])
    memories = [project_memory(block, config, memory, Call()) for block in blocks]
    memory_segment_ids = None if source is None else source.segment_ids
    return Decoder(blocks, memories, memory_segment_ids, jnp.asarray(padding))


def empty_cache(params: Params, config: ModelConfig, batch: tuple[int, ...], length: int) -> Cache:
    """Room for `length` tokens in each block."""
    heads = *batch, config.key_value_heads
    key = jnp.zeros((*heads, config.key_width, length), _dtype(params))
    value = jnp.zeros((*heads, length, config.value_width), _dtype(params))
    return (KeyValues(key, value),) * config.decoder_layers


def empty_beam_cache(
    params: Params, config: ModelConfig, batch: int, beams: int, room: int
) -> Cache:
    """The cache that `beam_step` takes, with `room` for that many tokens in each beam."""
    if beams > _MOST_SHARING_BEAMS:
        return empty_cache(params, config, (batch, beams), room)
    return empty_cache(params, config, (batch,), beams * room)


def decode_step(
    params: Params,
    config: ModelConfig,
    decoder: Decoder,
    cache: Cache,
    tokens: Int[Array, "... n"],
    start: int | Array,
) -> tuple[Float[Array, "... n vocab_size"], Cache]:
    """The logits for `tokens`, which follow the `start` tokens in `cache`, and the fuller cache."""
    places, room = start + jnp.arange(tokens.shape[-1]), jnp.arange(cache[0].value.shape[-2])
    positions, key_positions = (
        jnp.subtract(*jnp.broadcast_arrays(each, decoder.padding[..., None]))
        for each in (places, room)
    )
    own = params["decoder"].get("positions", {})
    sight = Sight(
        Visibility(True, key_ids=(key_positions >= 0) * 1, window=config.window, offset=start),
        Visibility(key_ids=decoder.memory_segment_ids),
        place(own, config, jnp.maximum(positions, 0), jnp.maximum(key_positions, 0), causal=True),
        start,
    )
    return _through_blocks(params, config, decoder, cache, tokens, sight)


def beam_step(
    params: Params,
    config: ModelConfig,
    decoder: Decoder,
    cache: Cache,
    tokens: Int[Array, "batch beams"],
    position: Int[Array, " batch"],
    lineage: Int[Array, "batch beams room"],
) -> tuple[Float[Array, "batch beams vocab_size"], Cache]:
    """`decode_step` for one token of each beam, with each row at its own `position`.

    A row's beams share one sequence in the cache, which holds their tokens step after step. A mask
    shows each beam its own ancestors, so nothing is moved when beams overtake each other.
    """
    _, beams, room = lineage.shape
    if beams > _MOST_SHARING_BEAMS:
        return _wide_beam_step(params, config, decoder, cache, tokens, position, lineage)
    key_positions, writers = jnp.divmod(jnp.arange(room * beams)[None], beams)
    behind = position[:, None] - key_positions
    near = (behind >= 0) & (behind < (config.window or room))
    mask = unfused(lambda: near[:, None] & (lineage.repeat(beams, -1) == writers[None]))
    own, positions = params["decoder"].get("positions", {}), position[:, None]
    sight = Sight(
        Visibility(True, mask=mask, offset=room * beams),
        Visibility(key_ids=decoder.memory_segment_ids),
        place(own, config, positions, jnp.broadcast_to(key_positions, near.shape), causal=True),
        position * beams,
    )
    return _through_blocks(params, config, decoder, cache, tokens, sight)


def _wide_beam_step(
    params: Params,
    config: ModelConfig,
    decoder: Decoder,
    cache: Cache,
    tokens: Array,
    position: Array,
    lineage: Array,
) -> tuple[Array, Cache]:
    """Each beam has a KV cache of its own, which it first copies from its parent."""

    def of_row(
        source: tuple, cache: Cache, tokens: Array, position: Array, lineage: Array
    ) -> tuple[Array, Cache]:
        memories, segment_ids = jax.tree.map(lambda x: x[None], source)
        own = dataclasses.replace(decoder, memories=memories, memory_segment_ids=segment_ids)
        cache = jax.tree.map(lambda x: x[lineage[:, jnp.maximum(position - 1, 0)]], cache)
        logits, cache = decode_step(params, config, own, cache, tokens[:, None], position)
        return logits[:, 0], cache

    source = decoder.memories, decoder.memory_segment_ids
    return jax.vmap(of_row)(source, cache, tokens, position, lineage)


def _through_blocks(
    params: Params, config: ModelConfig, decoder: Decoder, cache: Cache, tokens: Array, sight: Sight
) -> tuple[Array, Cache]:
    x, written = first_vectors(params, config, "decoder", tokens, sight.placed), []
    for index, (block, memory) in enumerate(zip(decoder.blocks, decoder.memories, strict=True)):
        call = Call(layer=index, causal=True, implementation=for_reading(tokens.shape[-1]))
        x, seen = cached_block(block, config, x, memory, sight, cache[index], call)
        written.append(seen)
    x = final_norm(params["decoder"], config, x, Call(layer=len(written), causal=True))
    return to_logits(params["embedding"], config, x), tuple(written)


def _dtype(params: Params) -> jnp.dtype:
    return params["embedding"]["tokens"].dtype
