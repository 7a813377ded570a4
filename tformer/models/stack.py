"""N blocks, one after the other (section 3.1 of the paper)."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tformer.config.model import Layer, ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import fold_into_dropout_key
from tformer.layers.block import Vectors
from tformer.layers.call import Call
from tformer.layers.linear import Params
from tformer.layers.norm import init_norm
from tformer.layers.positions import init_positions
from tformer.layers.slots import by_name, choose_layer, no_cost, no_parameters
from tformer.layers.taps import no_tap
from tformer.models.blocks import Blocks, final_norm
from tformer.models.pattern import init_blocks


def init_stack(
    key: Array, config: ModelConfig, layers: int, *, cross_attention: bool = False
) -> Params:
    """Random parameters for `stack`. Its blocks share one tree, with a leading [layers] axis.

    >>> config = tformer.ModelConfig(d_model=16, d_ff=32, num_heads=2)
    >>> params = tformer.init_stack(jax.random.key(0), config, layers=2)
    >>> params["blocks"]["feed_forward"]["expand"]["kernel"].shape
    (2, 16, 32)
    """
    if layers < 1:
        raise InputError(f"a stack needs at least one layer, not {layers}")
    keys, variant_key = jax.random.split(key, layers + 2), jax.random.fold_in(key, layers + 2)
    params = {"blocks": init_blocks(keys[:layers], config, cross_attention)}
    if positions := init_positions(keys[-2], config):
        params["positions"] = positions
    if config.norm_placement != "post":
        params["final_norm"] = init_norm(keys[-1], config)
    if variant := choose_layer(config, "stack", STACKS).init(variant_key, config):
        params["variant"] = variant
    return params


def stack(params: Params, config: ModelConfig, x: Vectors, call: Call) -> Vectors:
    """Applies the blocks as the stack slot's layer joins them, and with pre-norm a final norm."""
    x = call.tap("input", jnp.broadcast_to(x, (*call.shape, config.d_model)))
    remat = call.remat and call.tap is no_tap  # What a tap reads could not leave a checkpoint.
    left, call = call.shared, dataclasses.replace(call, stack_input=x, shared={}, remat=remat)
    blocks = Blocks.of(params, config, call)

    wiring = choose_layer(config, "stack", STACKS).apply
    key = fold_into_dropout_key(call.dropout_key, len(blocks))
    x = wiring(params.get("variant", {}), config, x, blocks, call.within("stack", dropout_key=key))
    left.update(call.shared)

    last = dataclasses.replace(call, layer=jnp.int32(len(blocks)))
    return call.tap("output", final_norm(params, config, x, last))


def sequential(
    params: Params, config: ModelConfig, x: Vectors, blocks: Blocks, call: Call
) -> Vectors:
    """The paper's wiring: each block once, and in turn."""
    return blocks(x)


STACKS = by_name(Layer("sequential", no_parameters, sequential, no_cost))
