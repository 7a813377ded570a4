"""Works out a sequence's masks and positions, once, for all the layers that read it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.layers.call import Aux, Call
from tformer.layers.linear import Params
from tformer.layers.masks import MaskRule
from tformer.layers.positions import POSITIONS, init_positions
from tformer.layers.slots import choose_layer
from tformer.layers.taps import no_tap


def for_sequence(
    call: Call,
    shape: tuple[int, ...],
    *,
    causal: bool,
    segment_ids: Int[Array, "... length"] | None = None,
    positions: Array | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    memory: Float[Array, "... memory_length d_model"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
) -> Call:
    """The call for a full pass over tokens of this `shape`, which may attend to a `memory` too."""
    *leading, length = shape
    if memory is not None:
        shape = (*jnp.broadcast_shapes(tuple(leading), memory.shape[:-2]), length)
    positions = count_positions(length, segment_ids) if positions is None else positions
    rule = MaskRule(queries=length, keys=length, query_ids=segment_ids)
    memory_length = 0 if memory is None else memory.shape[-2]
    return dataclasses.replace(
        call,
        shape=shape,
        query_positions=positions,
        key_positions=positions,
        mask_rule=dataclasses.replace(rule, causal=causal, key_ids=segment_ids, allowed=mask),
        memory=memory,
        memory_mask_rule=dataclasses.replace(rule, keys=memory_length, key_ids=memory_segment_ids),
    )


def count_positions(
    length: int, segment_ids: Int[Array, "... length"] | None
) -> Int[Array, "... length"]:
    """Counts positions 0, 1, 2… anew in each segment. Padding gets position 0."""
    if segment_ids is None:
        return jnp.arange(length)
    index = jnp.broadcast_to(jnp.arange(length), segment_ids.shape)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=-1), index, 0)
    return jnp.where(segment_ids == 0, 0, index - jax.lax.cummax(starts, axis=index.ndim - 1))


def encode_positions(
    params: Params, config: ModelConfig, call: Call
) -> tuple[Float[Array, "... length d_model"] | None, Call]:
    """Applies the position layer, to which `params` belong, and the config's sliding window.

    Returns any vectors for the embeddings, and the call with what concerns self-attention.
    """
    layer, call = choose_layer(config, "positions", POSITIONS), _windowed(call, config.window)
    inner = call.within("positions", dropout_key=None)
    encoding = layer.apply(params, config, call.query_positions, call.key_positions, inner)
    biases = [
        jnp.array(each, ndmin=3) for each in (encoding.bias, call.callers_bias) if each is not None
    ]
    return encoding.vectors, dataclasses.replace(
        call,
        angles=encoding.angles,
        bias=functools.reduce(jnp.add, jnp.broadcast_arrays(*biases)) if biases else None,
    )


def _windowed(call: Call, window: int | None) -> Call:
    """The call with a sliding window, which while decoding also decides what the KV cache holds."""
    rule = dataclasses.replace(call.mask_rule, window=window)
    if (cache := call.cache) is None:
        return dataclasses.replace(call, mask_rule=rule)
    ring = cache.ring_positions(rule)
    if ring is None:
        positions = jnp.broadcast_to(jnp.arange(cache.capacity), (call.shape[0], cache.capacity))
    else:
        positions = jnp.maximum(ring, 0)
    rule = dataclasses.replace(rule, keys=positions.shape[-1], key_indices=ring)
    return dataclasses.replace(call, key_positions=positions, mask_rule=rule)


def position_parts(config: ModelConfig, call: Call) -> tuple[bool, bool, bool]:
    """Whether the config's position layer gives vectors, angles and a bias. Nothing is computed."""

    def parts() -> tuple[Array | None, ...]:
        apart = dataclasses.replace(call, callers_bias=None, tap=no_tap, aux=Aux())
        vectors, encoded = encode_positions(
            init_positions(jax.random.key(0), config), config, apart
        )
        return vectors, encoded.angles, encoded.bias

    vectors, angles, bias = (part is not None for part in jax.eval_shape(parts))
    return vectors, angles, bias
