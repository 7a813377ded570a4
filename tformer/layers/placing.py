"""From a sequence's segments to its positions, and to what its position layer makes of them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.linear import Params
from tformer.layers.positions import POSITIONS, Positions
from tformer.layers.slots import Call


def count_positions(
    length: int, segment_ids: Int[Array, "... length"] | None, given: Array | None = None
) -> Int[Array, "... length"]:
    """The `given` positions, or else 0, 1, 2… anew in each segment. Padding stands at 0."""
    if given is not None:
        if (given := jnp.asarray(given)).shape[-1:] != (length,):
            raise InputError(f"positions must be [..., {length}], not {given.shape}")
        return given
    if segment_ids is None:
        return jnp.arange(length)
    segment_ids = jnp.asarray(segment_ids)
    index = jnp.broadcast_to(jnp.arange(length), segment_ids.shape)
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=-1), index, 0)
    return jnp.where(segment_ids == 0, 0, index - jax.lax.cummax(starts, axis=index.ndim - 1))


def init_positions(key: Array, config: ModelConfig) -> Params:
    """The parameters of the layer that `config.positions` names."""
    return config.layer("positions", POSITIONS).init(key, config)


def place(
    params: Params, config: ModelConfig, positions: Array, key_positions: Array, causal: bool
) -> Positions:
    """Applies that layer, to which `params` belong."""
    layer = config.layer("positions", POSITIONS)
    placed = layer.apply(params, config, positions, key_positions, Call(causal=causal))
    if not isinstance(placed, Positions):
        raise InputError(f"the position layer {layer.name!r} must return a tformer.Positions")
    return placed


def place_outside_stack(config: ModelConfig, positions: Array, causal: bool) -> Positions:
    """`place` for a lone block or attention, which has none of a stack's position parameters."""
    shapes = jax.eval_shape(lambda: init_positions(jax.random.key(0), config))
    if not shapes:
        return place({}, config, positions, positions, causal)
    placed = jax.eval_shape(lambda own: place(own, config, positions, positions, causal), shapes)
    if placed.angles is not None or placed.bias is not None:
        raise InputError(
            f"the blocks of a stack share the parameters of positions={config.positions!r}: "
            "use init_stack and stack, with one layer if need be"
        )
    return Positions()
