"""N blocks, one after the other."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.kernels.dropout import split_dropout_key
from tformer.kernels.implementation import Implementation
from tformer.layers.block import block, init_block
from tformer.layers.linear import Params
from tformer.layers.norm import init_layer_norm, layer_norm


def init_stack(
    key: Array, config: ModelConfig, layers: int, *, cross_attention: bool = False
) -> Params:
    """The blocks as one tree with a leading [layers] axis, and for pre-norm a final norm."""
    if layers < 1:
        raise InputError(f"a stack needs at least one layer, not {layers}")
    keys = jax.random.split(key, layers)
    blocks = jax.vmap(lambda key: init_block(key, config, cross_attention=cross_attention))(keys)
    if config.norm_placement == "pre":
        return {"blocks": blocks, "final_norm": init_layer_norm(config)}
    return {"blocks": blocks}


def stack(
    params: Params,
    config: ModelConfig,
    x: Float[Array, "... length d_model"],
    memory: Float[Array, "... memory_length d_model"] | None = None,
    *,
    causal: bool = False,
    segment_ids: Int[Array, "... length"] | None = None,
    memory_segment_ids: Int[Array, "... memory_length"] | None = None,
    mask: Bool[Array, "... length length"] | None = None,
    dropout_key: Array | None = None,
    implementation: Implementation = "plain",
) -> Float[Array, "... length d_model"]:
    """Applies each block in turn; the arguments are those of `block`."""
    blocks = unstack_blocks(params)
    for layer, key in zip(blocks, split_dropout_key(dropout_key, len(blocks)), strict=True):
        x = block(
            layer,
            config,
            x,
            memory,
            causal=causal,
            segment_ids=segment_ids,
            memory_segment_ids=memory_segment_ids,
            mask=mask,
            dropout_key=key,
            implementation=implementation,
        )
    return final_norm(params, config, x)


def unstack_blocks(params: Params) -> list[Params]:
    """Each block's own parameters."""
    # The gradient of `unstack` is one concatenation; that of indexing is a padded copy per layer.
    leaves, tree = jax.tree.flatten(params["blocks"])
    layers = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(tree, layer) for layer in layers]


def final_norm(
    params: Params, config: ModelConfig, x: Float[Array, "... d_model"]
) -> Float[Array, "... d_model"]:
    """Pre-norm blocks leave their sum unnormalised; post-norm blocks end in a norm already."""
    if ("final_norm" in params) != (config.norm_placement == "pre"):
        raise InputError(
            f"these parameters were not made for norm_placement={config.norm_placement}"
        )
    return layer_norm(params["final_norm"], config, x) if config.norm_placement == "pre" else x
